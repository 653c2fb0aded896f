"""`vmap`."""

from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._api.arguments import Function, check_chunk_size, wraps
from jetfold._caches.programs import traced
from jetfold._errors import unsupported
from jetfold._tracing import sparse
from jetfold._tracing.aliasing.mutation import check_not_leaf, write
from jetfold._tracing.batches import sample, stack
from jetfold._tracing.placeholder import placeholder, stand_in
from jetfold._tracing.random.chunked_rng import ChunkedDraws
from jetfold._tracing.references import Ref
from jetfold._tracing.session import flatten, unflatten
from jetfold._tracing.signature import check_plain
from jetfold._tracing.subclasses import subclass_of, with_subclass
from jetfold._tracing.tape import dense
from jetfold._tracing.trace import Trace
from jetfold._tracing.user_rules.rules import require_same_draws


def check_randomness(randomness: str) -> None:
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(
            f"Only allowed values for randomness are 'error', 'different', or 'same'. "
            f"Got {randomness}"
        )


def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """Map `func` over an axis of its arguments, as `torch.func.vmap` does.

    `in_dims` and `out_dims` give the axis for each argument and result, or `None` for one that is
    not mapped; keyword arguments never are. `randomness` is "error", "same" or "different".

    The outermost `vmap` runs in tiles, so its memory is flat in the batch size without
    `chunk_size`, which only caps the tile.
    """
    check_randomness(randomness)
    check_chunk_size("vmap", chunk_size)

    @wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, spec, dims = sparse.trees.mapped(*_mapped_inputs(args, in_dims))
        if any(not isinstance(d, int | None) for d in _torch.tree_flatten(out_dims)[0]):
            raise ValueError(f"vmap: out_dims must be an int, None or a tree of them: {out_dims}")
        stacks = {
            i: x.movedim(d, 0) if d else stand_in(x)
            for i, (x, d) in enumerate(zip(leaves, dims, strict=True))
            if d is not None
        }
        sizes = [x.shape[0] for x in stacks.values()]
        if len(set(sizes)) != 1:
            raise ValueError(
                f"vmap: Expected all tensors to have the same size in the mapped dimension, got "
                f"sizes {sizes}"
                if sizes
                else "vmap: Expected at least one Tensor to vmap over"
            )
        outermost = _torch.state.trace is None
        layout: list[Any] = []

        def call(samples: dict[int, Tensor]) -> list[Tensor | None]:
            for i, x in samples.items():
                subclass = subclass_of(leaves[i])
                with_subclass(x, subclass and subclass.of_a_sample())
            filled = [samples.get(i, leaf) for i, leaf in enumerate(leaves)]
            results, out_spec = flatten(func(*unflatten(filled, spec), **kwargs))
            axes = _output_dims(results, out_spec, out_dims)
            results, *layout[:] = sparse.trees.spread(results, out_spec, axes)
            return results

        def body(trace: Trace) -> list[Any]:
            if not trace.maps and chunk_size is not None:
                trace.chunk = min(chunk_size, trace.chunk or chunk_size)
            draws, device = None, next(iter(stacks.values())).device
            chunk = chunk_size or sizes[0]
            if (
                outermost
                and randomness == "different"
                and chunk < sizes[0]
                and device.type != "meta"
            ):
                draws = ChunkedDraws(sizes[0], chunk, device)
            return _map(
                trace,
                call,
                stacks,
                layout,
                size=sizes[0],
                randomness=randomness,
                at_run_time=outermost,
                draws=draws,
            )

        results = zip(traced(body), layout[1], strict=True)
        return unflatten([_moved(y, d) if d else y for y, d in results], layout[0])

    return mapped


def _moved(result: Tensor, dim: int) -> Tensor:
    """A result keeps the graph that `enable_grad` inside the function has given it."""
    with torch.set_grad_enabled(torch.is_grad_enabled() or not _torch.is_tracing()):
        return result.movedim(0, dim).contiguous()


def _mapped_inputs(args: tuple[Any, ...], in_dims: Any) -> tuple[list[Any], Any, list[int | None]]:
    if not isinstance(in_dims, int | tuple):
        raise ValueError(f"vmap: expected `in_dims` to be an int or a tuple, got {type(in_dims)}")
    if not args:
        raise ValueError("vmap: got no inputs. A function with no inputs cannot be mapped.")
    leaves, spec = _torch.tree_flatten(args)
    dims = (
        [in_dims] * len(leaves)
        if isinstance(in_dims, int)
        else _torch.broadcast_prefix(in_dims, spec)
    )
    if dims is None:
        raise ValueError(f"vmap: in_dims={in_dims} is not compatible with the inputs {spec}")
    for leaf, dim in zip(leaves, dims, strict=True):
        if dim is None:
            continue
        if not isinstance(dim, int):
            raise ValueError(f"vmap: Got in_dim={dim}, but it must be an integer or None")
        if not isinstance(leaf, Tensor):
            raise ValueError(
                f"vmap: Got in_dim={dim} for an input of type {type(leaf)}. We cannot vmap over "
                "non-Tensor arguments, please use None as the respective in_dim"
            )
        if leaf.is_nested:
            check_plain(leaf)
        if not -leaf.dim() <= dim < leaf.dim():
            raise ValueError(f"vmap: Got in_dim={dim} for a Tensor of dimensionality {leaf.dim()}")
    return leaves, spec, dims


def _output_dims(results: list[Any], spec: Any, out_dims: Any) -> list[int | None]:
    if spec is None and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    if isinstance(out_dims, int | None):
        dims: list[Any] | None = [out_dims] * len(results)
    else:
        dims = None if spec is None else _torch.broadcast_prefix(out_dims, spec)
    if dims is None:
        raise ValueError(f"vmap: out_dims={out_dims} is not compatible with the outputs' structure")
    for result, dim in zip(results, dims, strict=True):
        if dim is not None and not isinstance(result, Tensor):
            raise ValueError(
                f"vmap: the function must only return Tensors, got type {type(result)}. "
                "Did you mean to set out_dims=None for that output?"
            )
    return dims


def _map(
    trace: Trace, call: Any, stacks: dict[int, Tensor], layout: list[Any], **options: Any
) -> list[Any]:
    level = trace.open("map", **options)
    try:
        if level.at_run_time:
            trace.size = level.size
        samples = {i: sample(trace, level, stacked) for i, stacked in stacks.items()}
        refs = {i: x.ref for i, x in samples.items()}
        results: list[Any] = call(samples)
        if level.randomness == "same":
            require_same_draws(trace)
        for result, dim in zip(results, layout[1], strict=True):
            if (
                dim is None
                and isinstance(result, Tensor)
                and trace.flags[trace.value_of(result)] & level.bit
            ):
                raise ValueError("vmap: cannot return a mapped tensor when its out_dim is None")
        slots = [i for i, dim in enumerate(layout[1]) if dim is not None]
        changed = [i for i, ref in refs.items() if ref.version]
        checks = [i for i, (value, _) in enumerate(trace.checks) if trace.flags[value] & level.bit]
        values = [trace.value_of(results[i]) for i in slots]
        values += [refs[i].value for i in changed] + [trace.checks[i][0] for i in checks]
        stacked = iter(stack(trace, level, values))
    finally:
        trace.close(level)
    for i in slots:
        type = trace.ref(results[i]).meta.type
        meta = dense(type.with_shape((level.size, *type.shape)))
        results[i] = placeholder(Ref(trace, next(stacked), meta))
    for i in changed:
        if level.at_run_time:
            check_not_leaf(stacks[i])
            _check_alone(trace, stacks[i], level.sources[list(refs).index(i)])
            trace.outside.mutated[Ref(trace, next(stacked), refs[i].meta)] = stacks[i]
        else:
            write(trace, trace.ref(stacks[i]), next(stacked))
    for i in checks:
        trace.checks[i] = (next(stacked), trace.checks[i][1])
    return results


def _check_alone(trace: Trace, changed: Tensor, own: int) -> None:
    """A mapped argument is written back at the end, so no other input may share its entries."""
    with _torch.Suspended():
        storage = _torch.storage_id(changed)
        others = [
            x for v, x in trace.tensors.items() if v != own and _torch.storage_id(x) == storage
        ]
        if not others or changed.is_meta:
            return
        marks = torch.zeros(changed.untyped_storage().nbytes(), dtype=torch.bool)

        def bytes_of(x: Tensor) -> Tensor:
            width = x.itemsize
            strides = [step * width for step in x.stride()]
            return marks.as_strided((*x.shape, width), (*strides, 1), x.storage_offset() * width)

        bytes_of(changed).fill_(True)
        if any(bytes_of(x).any() for x in others):
            what = "changing a mapped argument that shares memory with another tensor in use"
            raise unsupported(what, "Clone one of them.")
