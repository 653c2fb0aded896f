"""All access to PyTorch's private interfaces. `tests/test_torch.py` checks each assumption."""

from jetfold._torch.autograd import *  # noqa: F403
from jetfold._torch.calls import *  # noqa: F403
from jetfold._torch.modes import *  # noqa: F403
from jetfold._torch.onednn import *  # noqa: F403
from jetfold._torch.operators import *  # noqa: F403
from jetfold._torch.patches import *  # noqa: F403
from jetfold._torch.processor import *  # noqa: F403
from jetfold._torch.tensors import *  # noqa: F403
from jetfold._torch.trees import *  # noqa: F403
