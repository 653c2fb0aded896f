"""The core primitives, in which all derivatives are expressed, and functions that build them.

Primitives that belong to one family of operations stand beside its lowerings, in `_lowerings`.
"""

from jetfold._primitives.arithmetic import *  # noqa: F403
from jetfold._primitives.constant import *  # noqa: F403
from jetfold._primitives.contraction import *  # noqa: F403
from jetfold._primitives.einsum import *  # noqa: F403
from jetfold._primitives.elementwise import *  # noqa: F403
from jetfold._primitives.indexing import *  # noqa: F403
from jetfold._primitives.markers import *  # noqa: F403
from jetfold._primitives.shape import *  # noqa: F403
from jetfold._primitives.slicing import *  # noqa: F403
