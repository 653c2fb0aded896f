"""The derivatives of Dirichlet and beta draws, by implicit reparameterisation.

Each entry of a Dirichlet draw is a beta variable. It moves so as to keep its quantile, and the
other entries make room for it in proportion.
"""

from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._autodiff.fused import fused
from jetfold._graph import Node, Primitive, Tangents, axis_rules
from jetfold._lowerings.pointwise.special import DIGAMMA, LOGIT, LOGSIGMOID
from jetfold._lowerings.promotion import doubled
from jetfold._lowerings.random.gamma import half_line
from jetfold._lowerings.registry import Computed, aten, emit, lowering, replacement


def beta_slope(sample: Node, concentration: Node, total: Node) -> Node:
    """(dx/dα) / (1 - x), at a constant quantile of Beta(α, β) and a constant β = total - α.

    The log density of u = logit x is ℓ(u) = α log σ(u) + β log σ(-u), which is concave. So
    du/dα = ∫ ∂ℓ/∂α exp(ℓ(v) - ℓ(u)) dv, from u to the end towards which the density falls.
    """
    x, a, n = (p.unsqueeze(doubled(v), -1) for v in (sample, concentration, total))
    rise = a - n * x
    width = p.DETACH(1 / (p.ABS(rise) + p.SQRT(n * x * (1 - x))))
    width = p.where(rise > 0, -width, width)
    points, weights = half_line(x, 3000)
    u = LOGIT(x)
    v = u + width * points
    fall = a * (LOGSIGMOID(v) - LOGSIGMOID(u)) + (n - a) * (LOGSIGMOID(-v) - LOGSIGMOID(-u))
    integrand = (LOGSIGMOID(v) - DIGAMMA(a) + DIGAMMA(n)) * p.EXP(fall)
    return p.like(p.squeeze(p.sum_(integrand * weights, -1, keep=True) * width * x, -1), sample)


BETA_SLOPE = fused(
    "beta_slope",
    lambda *args: aten._dirichlet_grad(*args),
    beta_slope,
    batch=p.batch_leading(),
    axes=axis_rules.broadcasting,
)
"""Its value is PyTorch's approximation, so that gradients agree with PyTorch's."""
lowering(aten._dirichlet_grad)(BETA_SLOPE)


def _sample_jvp(x: Node, tangents: Tangents) -> Node | None:
    if tangents[1] is None:
        return None
    concentration = x.args[1]
    total = p.broadcast(p.sum_(concentration, -1, keep=True), x.shape)
    pushed = tangents[1] * BETA_SLOPE(x, concentration, total)
    return pushed - x * p.sum_(pushed, -1, keep=True)


DIRICHLET_SAMPLE = Primitive(
    "dirichlet_sample",
    lambda sample, concentration: sample.type,
    lambda sample, concentration: sample.clone(),
    jvp=_sample_jvp,
    batch=p.batch_leading(),
    axes=axis_rules.leading(1),
)


@replacement(_torch.DirichletDraw)
def _draw(concentration: Tensor) -> Computed:
    """PyTorch's own is a custom Function with only a first derivative, in reverse mode."""
    return emit(DIRICHLET_SAMPLE, aten._sample_dirichlet(concentration.detach()), concentration)
