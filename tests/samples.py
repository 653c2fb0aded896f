"""Nodes of every primitive, with values for their arguments, taken from small programs."""

import functools

import torch
from torch import linalg, special
from torch.nn import functional as F

import jetfold
from jetfold import _primitives as p
from jetfold._api.inspection import trace_call
from jetfold._autodiff.batching import batch
from jetfold._caches.programs import new_trace
from jetfold._graph import LEAF, Type, ancestors, leaf
from jetfold._limits.decompositions import DECOMPOSITIONS
from jetfold._lowerings.images.patches import OVERLAP_ADD, PATCHES, Window
from jetfold._lowerings.indexing.embedding import RENORM
from jetfold._lowerings.linalg.spectral import EIGH
from jetfold._lowerings.random.dirichlet import BETA_SLOPE, DIRICHLET_SAMPLE
from jetfold._lowerings.random.gamma import GAMMA_SAMPLE, GAMMA_SLOPE
from jetfold._planner.search import as_written
from jetfold._primitives.sparse import POSITIONS
from jetfold._rewrites.peephole import ADD_PRODUCT, ADD_SCALED
from jetfold._rewrites.reassociation.gram import GRAM
from jetfold._rewrites.vanishing import CHANGE, UNDEFINED
from jetfold._tracing.tape import build

aten = torch.ops.aten


def rand(*shape):
    return 0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)


def evaluate(outputs, values):
    """The value of every node, by its own kernel."""
    values = dict(values)
    for node in ancestors(outputs):
        if node.op is not LEAF:
            args = [values[arg] for arg in node.args]
            if node.op is p.CONTRACT:
                left, right, out = map(list, node.params["labels"])
                values[node] = torch.einsum(args[0], left, args[1], right, out)
            elif node.op.kernel is None:
                values[node] = args[0]
            else:
                values[node] = node.op.kernel(*args, **node.params)
    return values


def index(x, bound):
    return (x.detach() * bound).long()


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-2])


def complex_of(x):
    return torch.complex(x, x.flip(-1))


def on_pattern(x):
    places = torch.stack([index(x[0, 0], 3), torch.arange(4)])
    matrix = torch.sparse_coo_tensor(places, x[0, 0], (3, 4), check_invariants=False)
    return matrix @ x[1].T


def resampled(x):
    line, plane, volume = x, x.view(2, 3, 2, 2), x.view(2, 3, 1, 2, 2)
    twice = functools.partial(F.interpolate, scale_factor=2)
    modes = ["bilinear", "bicubic", *["lanczos"] * hasattr(aten, "_upsample_lanczos2d_aa")]
    return [
        *(
            twice(y, mode=mode)
            for y in (line, plane, volume)
            for mode in ("nearest", "nearest-exact")
        ),
        *(twice(plane, mode=mode) for mode in modes[:2]),
        *(twice(plane, mode=mode, antialias=True) for mode in modes),
        *(twice(line, mode="linear"), twice(volume, mode="trilinear")),
        *(F.avg_pool2d(plane, 2), F.avg_pool3d(volume, (1, 2, 2))),
        *(F.adaptive_avg_pool2d(plane, 3), F.adaptive_avg_pool3d(volume, 3)),
    ]


def ctc(x):
    labels = torch.tensor([[1, 2], [2, 1], [3, 3]])
    return F.ctc_loss(x.permute(2, 1, 0).repeat(1, 1, 2).log_softmax(-1), labels, [4] * 3, [2] * 3)


UNARY = """abs acos asin asinh atan atanh cos cosh sin sinh tan tanh exp expm1 log log1p log2 log10
sqrt rsqrt sigmoid erf erfc erfinv ceil floor round trunc sign lgamma digamma logit sinc exp2 relu
reciprocal nan_to_num isnan signbit i0 angle frac isneginf isposinf"""
BINARY = """add sub mul div pow atan2 hypot maximum minimum fmod remainder eq ne lt le gt ge
logaddexp xlogy copysign nextafter igamma igammac floor_divide fmax fmin logaddexp2"""
SPECIAL = """bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1e log_ndtr ndtri
modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1"""
POLYNOMIALS = [name for name in special.__all__ if "polynomial" in name]
ACTIVATIONS = """elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu
softplus softshrink"""
INTEGER = "bitwise_left_shift bitwise_right_shift bitwise_xor gcd lcm"

PROGRAMS = [
    *(getattr(torch, name) for name in UNARY.split()),
    *(lambda x, name=name: getattr(torch, name)(x, x[0].cos()) for name in BINARY.split()),
    *(getattr(special, name) for name in SPECIAL.split()),
    *(getattr(F, name) for name in ACTIVATIONS.split()),
    lambda x: [getattr(special, name)(x.detach(), index(x, 4)) for name in POLYNOMIALS],
    lambda x: [getattr(torch, name)(index(x, 9), index(x[0], 4)) for name in INTEGER.split()],
    lambda x: (special.airy_ai(x.detach()), special.xlog1py(x, x), special.zeta(2.5, x)),
    lambda x: (
        (x + 1).acosh(),
        x.clamp(0.3, 0.6),
        x.lerp(x[0], x),
        x.detach().heaviside(x[0].detach()),
    ),
    lambda x: (F.threshold(x, 0.5, 0), F.prelu(x - 0.5, x[0, :, 0]), x.norm(dim=1).sin()),
    lambda x: (~(x > 0.5), (x > 0.2).all(1), (x > 0.8).any(1)),
    lambda x: (complex_of(x).angle(), complex_of(x).sgn()),
    lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, 0, 255),
    lambda x: [
        f(x, x.flip(0))
        for f in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.huber_loss)
    ],
    lambda x: [f(positive(x.detach())) for f in (linalg.eigvalsh, linalg.eigvals, linalg.svdvals)],
    resampled,
    lambda x: (x.sum(1), x.permute(2, 0, 1), x.reshape(2, 12), x.flip(1), x[:, 1:], x.float()),
    lambda x: (
        torch.cat([x, x.exp()], 1),
        x[..., :3].diagonal(0, 1, 2),
        x.tril(),
        x.unfold(2, 2, 1),
    ),
    lambda x: (x @ x.exp().mT, x @ x[0].T, x.gather(1, index(x, 3)), x[:, index(x[0, 0], 3)]),
    lambda x: (x.softmax(1), x.log_softmax(2), x.logsumexp(1), x.amax(1), x.amin(2), x.median()),
    lambda x: (x.cumsum(1), x.cumprod(1), x.logcumsumexp(2), x.flatten(1).prod(1)),
    lambda x: (x.cummax(1), x.cummin(1), x.max(1), x.min(1), x.sort(1), x.topk(2), x.kthvalue(2)),
    lambda x: (x.mode(), x.median(1), x.nanmedian(1)),
    lambda x: (torch.searchsorted(x.sort().values, x), torch.isin(x, x[0, 0]), x.frexp()),
    lambda x: (x.view(torch.int32), torch.view_as_real(complex_of(x)), complex_of(x).abs()),
    lambda x: (x.scatter(1, index(x, 3), x.exp()), x.scatter_reduce(1, index(x, 3), x, "prod")),
    lambda x: (torch.fft.fft(complex_of(x)), torch.fft.irfft(torch.fft.rfft(x))),
    lambda x: (F.pad(x, (1, 1, 1, 0)), F.pad(x, (1, 0), value=2.0)),
    lambda x: [F.pad(x, (1, 1), mode) for mode in ("reflect", "replicate")],
    lambda x: (F.layer_norm(x, (4,)), F.group_norm(x, 1)),
    lambda x: [torch.cdist(x, x.exp(), power) for power in (1.5, 2, torch.inf)],
    lambda x: [
        torch.cdist(x.repeat(1, 9, 3), x.exp().repeat(1, 1, 3), power) for power in (1.5, 2)
    ],
    lambda x: (F.conv1d(x, x.exp()[..., :2]), F.conv1d(x, x[0, :, None], groups=3)),
    lambda x: F.unfold(x.view(2, 1, 3, 4).repeat(1, 2, 1, 1), 2),
    lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2),
    lambda x: F.grid_sample(x.view(2, 2, 2, 3), x.view(2, 2, 3, 2), align_corners=True),
    lambda x: F.scaled_dot_product_attention(*[x.view(2, 2, 3, 2) + i for i in range(3)]),
    lambda x: F.scaled_dot_product_attention(*[x.view(2, 2, 3, 2)] * 3, is_causal=True),
    lambda x: (linalg.qr(x), linalg.svd(x, False), linalg.svdvals(x), linalg.pinv(x)),
    lambda x: [f(positive(x.mT)) for f in (linalg.det, linalg.slogdet, linalg.inv, linalg.lu)],
    lambda x: [f(positive(x)) for f in (linalg.eigh, linalg.eigvalsh, linalg.eigvals)],
    lambda x: (linalg.cholesky(positive(x)), linalg.matrix_exp(positive(x) / 4)),
    lambda x: linalg.solve(positive(x), x),
    lambda x: jetfold.grad(lambda a: linalg.det(a).sum())(positive(x.mT)),
    ctc,
]
"""Functions of a tensor of shape (2, 3, 4), whose entries lie between 0 and 1."""

MAPPED_PROGRAMS = [lambda x: (x.median(), x.nanmedian()), on_pattern]
"""Their primitives keep an axis only under `vmap`."""


def _with_gradient(f):
    def total(x):
        leaves = torch.utils._pytree.tree_leaves(f(x))
        reals = [y.real if y.is_complex() else y for y in leaves]
        return sum((y * y).sum() for y in reals if y.is_floating_point()) + x.sum(), leaves

    return jetfold.grad(total, has_aux=True)


def _traced(f, x):
    job = trace_call(_with_gradient(f), (x,), new_trace())[0].job
    graph = build(job.tape, job.numbers)
    return as_written(graph.outputs), dict(zip(graph.inputs, job.tensors, strict=True))


def _mapped(outputs, inputs):
    stacks = {x: leaf(x.type.with_shape((2, *x.shape))) for x in inputs}
    return batch(outputs, stacks, 2), {stacks[x]: torch.stack([t, t]) for x, t in inputs.items()}


def _built():
    """The primitives that only a pass makes, or that have gone by the end of planning."""
    x, y = (leaf(Type((2, 3), torch.float64, p.CPU)) for _ in range(2))
    nodes = [p.VARIABLE(x, name=0), p.WEAK(x), p.NO_GRAD(x), p.PRECOMPUTED(x, y)]
    nodes += [p.AS_WRITTEN(x)]
    nodes += [p.UNTRACKED_WRITE(x, y, forward=True), p.SCALE_COTANGENT(x, y)]
    nodes += [op(x, axis=0, size=2) for op in (p.TO_TILES, p.FROM_TILES)]
    nodes += [ADD_PRODUCT(x, x, y, value=2), ADD_SCALED(x, y, alpha=2)]
    nodes += [
        GAMMA_SAMPLE(x, y),
        GAMMA_SLOPE(x, y),
        DIRICHLET_SAMPLE(x, y),
        BETA_SLOPE(x, y, y + 1),
    ]
    nodes += [CHANGE(x), UNDEFINED(x, y, x > y, order=0)]
    image, places = p.unsqueeze(x, 2) * p.unsqueeze(y, 1), p.convert(x * 3, torch.int64)
    nodes += [RENORM(image, places, limit=0.3, order=2)]
    nodes += DECOMPOSITIONS[EIGH].uncoupled(image, [x, image], [image > 0.2])
    nodes += [GRAM(p.reshape(image, (2, 1, 1, 3, 3)), p.unsqueeze(image, 1), symmetric=True)]
    nodes += [POSITIONS(p.unsqueeze(places, 1), shape=(3,))]
    for order in ("ptc", "pct", "ctp"):
        params = {"taps": (2,), "window": Window((1,), (0,), (1,)), "order": order}
        nodes += [OVERLAP_ADD(PATCHES(image, **params), space=(3,), **params)]
    return nodes, {x: rand(2, 3), y: rand(2, 3)}


@functools.cache
def sampled():
    """By each primitive's name, its distinct nodes with their arguments' values."""
    found = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        graphs = [_built(), *(_traced(f, rand(2, 3, 4)) for f in PROGRAMS)]
        graphs += [_mapped(*_traced(f, rand(2, 3, 4))) for f in MAPPED_PROGRAMS]
        for outputs, inputs in graphs:
            values = evaluate(outputs, inputs)
            for node in ancestors(outputs):
                key = (*(x.type for x in node.args), *node.params.items())
                own = found.setdefault(node.op.name, {})
                own.setdefault(key, (node, [values[x] for x in node.args]))
    return {name: list(own.values()) for name, own in found.items()}
