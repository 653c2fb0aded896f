"""`torch.linalg` and its older spellings. Matrices lie in the last two axes."""

from jetfold._lowerings.linalg import (  # noqa: F401
    checks,
    determinants,
    exponential,
    lu,
    pseudoinverse,
    qr,
    spectral,
    triangular,
)
