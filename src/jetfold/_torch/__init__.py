"""All access to PyTorch's private interfaces. `tests/test_torch.py` checks each assumption."""

from jetfold._torch import shelf as shelf
from jetfold._torch import wrappers as wrappers
from jetfold._torch.compiler import *  # noqa: F403
from jetfold._torch.eager import *  # noqa: F403
