"""Random numbers. They are drawn while tracing and become inputs: never merged, never redrawn.

Under `vmap`, one draw covers all samples, in the shape that `torch.func` draws, so the two
consume the generator alike.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._errors import UnsupportedError, unsupported, user_line
from jetfold._graph import Node, Primitive, Type
from jetfold._lowerings.random.dropout import dealt
from jetfold._lowerings.random.gamma import reparameterised
from jetfold._tracing.aliasing.mutation import assign
from jetfold._tracing.batches import from_physical, stacked
from jetfold._tracing.recording import Level
from jetfold._tracing.replayable import Draw
from jetfold._tracing.signature import Application, application_of, metas_of, normalised
from jetfold._tracing.tape import Meta
from jetfold._tracing.trace import Trace

aten = torch.ops.aten
_TEMPLATED = (aten.bernoulli.p, aten.native_dropout.default)
"""Like the in-place and `_like` draws, these take only the layout of their first argument."""


class DrawInRuleError(UnsupportedError):
    """A rule runs once for each tile of a batch, so it cannot give all samples the same draws."""


def draw_in_rule() -> DrawInRuleError:
    what = "a random draw in a derivative rule or a hook with randomness='same'"
    remedy = "Draw in the forward pass, and keep the numbers for the rule."
    return DrawInRuleError(*unsupported(what, remedy).args)


def draw(trace: Trace, op: Any, args: Any, kwargs: dict[str, Any]) -> object:
    if trace.outside.fence is not None:
        trace.outside.fence.refuse_effect(f"the random operation {op}")
    if any(level.randomness == "refused" for level in trace.maps):
        raise draw_in_rule()
    if "error" in (*trace.directions, *(level.randomness for level in trace.maps)):
        raise RuntimeError(
            f"vmap: called the random operation {op} (at {user_line()}) in the randomness mode "
            "'error'. Pass randomness='same' or 'different', or draw outside the vmap."
        )
    if op.overloadpacket is aten.normal and any(isinstance(arg, Tensor) for arg in args):
        return _normal(trace, args, kwargs)
    if op is aten.rrelu_with_noise.default:
        return _rrelu(trace, *normalised(op, args, kwargs)[0])
    levels = [level for level in trace.maps if level.randomness == "different"]
    in_place = _torch.schema(op).is_mutable
    template = in_place or op.name().split(".")[0].endswith("_like") or op in _TEMPLATED
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    parameters = tensors[1:] if template else tensors
    same = sum(level.bit for level in trace.maps if level.randomness == "same")
    if trace.flags_of([trace.value_of(x) for x in parameters]) & same:
        raise RuntimeError(
            f"vmap: {op} (at {user_line()}) cannot draw the same numbers from a distribution "
            "that differs between samples. Pass randomness='different'."
        )
    if template and parameters:
        args = (args[0], *(_expanded(trace, x, args[0]) for x in args[1:]))
        parameters = [arg for arg in args[1:] if isinstance(arg, Tensor)]

    application = application_of(lambda x: trace.ref(x).meta, op, args, kwargs)
    sizes = tuple(level.size for level in levels)
    if trace.exported and parameters:
        result = _seeded(trace, application, tensors, levels)
    elif not parameters and (whole := _by_chunks(application, levels, template)) is not None:
        result = from_physical(trace, whole, levels)
    else:
        values = tuple(stacked(trace, x, levels) for x in parameters)
        sampler = functools.partial(_sample, application, sizes, template)
        result = _drawn(trace, sampler, values, _generator(application), levels)
    if op is aten._standard_gamma.default:
        result = trace.apply(reparameterised, (result, args[0]), {})
    if op is aten.native_dropout.default:
        return trace.apply(_dropped, (args[0], result), {"rate": args[1]}), result
    if in_place:
        assign(trace, args[0], result)
        return args[0]
    return result


def _generator(application: Application) -> torch.Generator | None:
    """Some schemas take it by position."""
    given = (*application.args, *application.kwargs.values())
    return next((x for x in given if isinstance(x, torch.Generator)), None)


def _expanded(trace: Trace, x: object, like: Tensor) -> object:
    return trace.apply(aten.expand.default, (x, like.shape), {}) if isinstance(x, Tensor) else x


def _by_chunks(application: Application, levels: Sequence[Level], template: bool) -> Tensor | None:
    if not levels or levels[0].draws is None:
        return None
    inner, whole = tuple(level.size for level in levels[1:]), None
    if application.kwargs.get("generator") is None:
        whole = levels[0].draws.begin(lambda n: _sample(application, (n, *inner), template, []))
    if whole is None:
        levels[0].draws.finish()
    return whole


def _drawn(
    trace: Trace,
    sample: Callable[[Sequence[Tensor]], Tensor],
    parameters: tuple[int, ...],
    generator: torch.Generator | None,
    levels: Sequence[Level],
) -> Tensor:
    """The parameters' values are read, but a replay can compute them, so that is no obstacle."""
    for value in parameters:
        trace.check_readable(value, "a random draw from a tensor's values")
    given = [trace.values.of(value) for value in parameters]
    with _torch.Suspended():
        tensor = sample(given)
    place = len(trace.flags), len(trace.entries)
    trace.replay.draws.append(Draw(*place, sample, parameters, generator))
    return from_physical(trace, tensor, levels)


def _normal(trace: Trace, args: Sequence[object], kwargs: dict[str, object]) -> Tensor:
    """`torch.normal` is a standard draw, scaled and shifted, with no derivative."""
    mean, std = (
        trace.apply(aten.detach.default, (x,), {}) if isinstance(x, Tensor) else x
        for x in (*args, 1.0)[:2]
    )
    if isinstance(std, Tensor):
        positive = trace.apply(aten.ge.Scalar, (std, 0), {})
        trace.require(positive, RuntimeError("normal expects all elements of std >= 0.0"))
    like = trace.apply(aten.add.Tensor, (mean, std), {})
    noise = (
        draw(trace, aten.randn_like.default, (like,), {})
        if not kwargs.get("generator")
        else draw(trace, aten.normal_.default, (like,), kwargs)
    )
    scaled = trace.apply(aten.mul.Tensor, (noise, std), {})
    result: Tensor = trace.apply(aten.add.Tensor, (scaled, mean), {})
    return result


def _dropped(x: Node, mask: Node, rate: float) -> Node:
    return x * p.like(mask, x) * (1 / (1 - rate) if rate < 1 else 0)


def _rrelu(
    trace: Trace, x: Tensor, noise: Tensor, lower: float, upper: float, _: bool, generator: object
) -> object:
    """PyTorch draws a slope only for each entry that is not positive, which takes their values."""
    if trace.maps or trace.exported:
        dtype = torch.float64 if x.device.type == "cpu" else x.dtype
        blank = trace.apply(aten.new_empty.default, (x, [x.numel()]), {"dtype": dtype})
        stream = draw(trace, aten.uniform_.default, (blank, lower, upper), {"generator": generator})
        slopes = trace.apply(dealt, (stream, x), {})
    else:
        value = trace.value(x)
        with _torch.Suspended():
            slopes = value.new_empty(value.shape)
            aten.rrelu_with_noise(value, slopes, lower, upper, True, generator)
        slopes = from_physical(trace, slopes, [])
    positive = trace.apply(aten.gt.Scalar, (x, 0), {})
    assign(trace, noise, trace.apply(aten.masked_fill.Scalar, (slopes, positive, 1), {}))
    return trace.apply(aten.mul.Tensor, (x, noise), {})


def _sample(
    application: Application, sizes: tuple[int, ...], template: bool, values: Sequence[Tensor]
) -> Tensor:
    """One draw, with leading axes of `sizes`."""
    op, operands = application.op, list(values)
    if template:
        like: Meta = application.operands[0]
        shape, span = sizes + like.shape, math.prod(like.shape)
        # Draws fill memory in order, so the samples follow each other, each laid out as its own.
        outer = [span * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
        inner = torch.empty_like(torch.empty_strided(like.shape, like.strides, **options)).stride()
        operands.insert(0, torch.empty_strided(shape, (*outer, *inner), **options))
    result: Tensor
    if sizes and op.overloadpacket is aten.multinomial:
        rows = application.run([operands[0].flatten(0, -2)])
        result = rows.reshape(*operands[0].shape[:-1], -1)
    elif sizes and not operands:
        names = [argument.name for argument in _torch.schema(op).arguments]
        if "size" in names:
            args, at = list(application.args), names.index("size")
            args[at] = sizes + tuple(args[at])
            result = op(*args, **application.kwargs)
        else:  # randperm
            rows = torch.stack([application.run([]) for _ in range(torch.Size(sizes).numel())])
            axes = tuple(range(len(sizes)))  # `torch.func` makes the inner level its outer loop
            result = rows.reshape(*sizes[::-1], -1).movedim(axes, axes[::-1])
    elif op is aten.native_dropout.default:
        result = application.run(operands)[1]
    else:
        result = application.run(operands)
    return result


def _seeded(trace: Trace, application: Application, tensors: Any, levels: Sequence[Level]) -> Any:
    """Without values to draw from, draw a seed, and let the program draw the rest from it."""
    sizes = tuple(level.size for level in levels)
    generator = _generator(application)
    if isinstance(application.args[-1], torch.Generator):
        application = application._replace(args=application.args[:-1])
    device = application.device
    sample = lambda _: torch.randint(1 << 62, sizes, generator=generator, device=device)
    seed = _drawn(trace, sample, (), generator, levels)
    recipe = (application.op, application.args, tuple(application.kwargs.items()))
    with _torch.Suspended():
        operands = [
            torch.ones(x.shape, dtype=x.dtype, device=x.device) for x in application.operands
        ]
        result = metas_of(application.run(operands, generator=torch.Generator(device)), device)
    return trace.apply(
        _seeded_draw, (seed, *tensors), {"recipe": _Recipe(recipe), "type": _Recipe(result.type)}
    )


class _Recipe:
    """Hides a tuple from the tracer, which would look for tensors in it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _seeded_draw(seed: Node, *operands: Node, recipe: _Recipe, type: _Recipe) -> Node:
    return SEEDED(seed, *operands, recipe=recipe, result=type.value)


def _seeded_kernel(seed: Tensor, *operands: Tensor, recipe: _Recipe, result: Any) -> Tensor:
    op, args, kwargs = recipe.value
    generator = torch.Generator(operands[0].device).manual_seed(int(seed.flatten()[0]))
    application = Application(op, args, {**dict(kwargs), "generator": generator}, [])
    return _sample(application, tuple(seed.shape), False, [x.clone() for x in operands])


SEEDED = Primitive(
    "seeded_draw",
    lambda seed, *_, recipe, result: Type(seed.shape + result[0], *result[1:]),
    _seeded_kernel,
    batch=p.batch_leading(),
    fusible=False,
    pure=False,
)
