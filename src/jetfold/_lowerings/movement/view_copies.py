"""The forms of views that share no memory: `*_copy` reads, and `*_scatter` writes."""

from torch import Tensor

from jetfold import _primitives as p
from jetfold import _torch
from jetfold._graph import Node, Number
from jetfold._lowerings.movement import views, windows  # noqa: F401  (their rules are copied)
from jetfold._lowerings.registry import LOWERINGS, Overload, aten, decomposition, lowering

_COPIED = """_conj _neg_view _reshape_alias alias detach diagonal expand permute select slice split
split_with_sizes squeeze t transpose unbind unfold unsqueeze view"""
for _name in _COPIED.split():
    for _copy_op in _torch.overloads(getattr(aten, f"{_name}_copy")):
        _view = getattr(getattr(aten, _name), _copy_op.name().partition(".")[2] or "default", None)
        if _view in LOWERINGS:
            LOWERINGS[_copy_op] = LOWERINGS[_view]


@lowering(aten.narrow_copy)
def _narrow_copy(x: Node, dim: int, start: int, count: int) -> Node:
    return p.narrow(x, dim, start + x.shape[dim] * (start < 0), count)


def _register_scatter(op: Overload, view: Overload) -> None:
    @decomposition(op)
    def scatter(x: Tensor, source: Tensor, *args: int | None) -> Tensor:
        result = x.clone()
        overwrite(view(result, *args), source)
        return result


def overwrite(window: Tensor, source: Tensor) -> None:
    """`copy_`, without broadcasting."""
    if window.shape != source.shape:
        raise RuntimeError(
            "expected src to have a size equal to the slice of self. "
            f"src size = {list(source.shape)}, slice size = {list(window.shape)}"
        )
    window.copy_(source)


_register_scatter(aten.slice_scatter, aten.slice.Tensor)
_register_scatter(aten.select_scatter, aten.select.int)
_register_scatter(aten.diagonal_scatter, aten.diagonal.default)


@decomposition(aten.fill_diagonal_.default)
def _fill_diagonal(x: Tensor, value: Number, wrap: bool) -> Tensor:
    """PyTorch's own goes through `as_strided`, which hides the diagonal from the planner."""
    if x.ndim < 2:
        raise RuntimeError("dimensions must larger than 1")
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise RuntimeError("all dimensions of input must be of equal length")
    for start in range(0, len(x) if wrap else 1, x.shape[1] + 1):
        entries = x[start:]
        while entries.ndim > 1:
            entries = entries.diagonal()
        entries.fill_(value)
    return x
