"""All access to PyTorch's private interfaces. `tests/test_torch.py` checks each assumption."""

from jetfold._torch.eager import *  # noqa: F403
