"""Sparse tensors among a transform's arguments and results. Their values take their places."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, strided

from jetfold import _torch
from jetfold._errors import unsupported
from jetfold._tracing.sparse.tensor import Source, Structure, coalesced, is_sparse, project, split


class SparseSpec(NamedTuple):
    """The structure of a tree that holds sparse tensors."""

    spec: Any
    size: int
    structures: tuple[tuple[int, Structure], ...]
    """For each sparse leaf, its place. If the indices are leaves too, each is None here."""


def holds_sparse(leaves: Sequence[object]) -> bool:
    with _torch.Unobserved():
        return any(map(is_sparse, leaves))


def variables(leaves: list[Any], spec: object) -> tuple[list[Any], Any]:
    """For derivatives: each sparse leaf is its values, and the spec keeps its indices."""
    if not holds_sparse(leaves):
        return leaves, spec
    leaves, structures = list(leaves), []
    for place, leaf in enumerate(leaves):
        if is_sparse(leaf):
            if leaf.is_sparse and not leaf.is_coalesced():
                leaf = coalesced(leaf) if _torch.is_tracing() else leaf.coalesce()
            structure, leaves[place] = split(leaf)
            structures.append((place, structure))
    return leaves, SparseSpec(spec, len(leaves), tuple(structures))


def results(api: str, leaves: list[Any], spec: Any) -> tuple[list[Any], Any]:
    """As `variables`, for the results of a function that `api` differentiates."""
    leaves, spec = variables(leaves, spec)
    if type(spec) is SparseSpec and api not in ("vjp", "jvp", "linearize"):
        raise unsupported(f"a sparse result under {api}", "Return its .values() instead.")
    return leaves, spec


def arguments(leaves: list[Any], spec: object) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """For `make_fx`: the leaves, with `values, *indices` for each sparse one, and the way back."""
    parts = [split(x) if isinstance(x, Tensor) and x.layout is not strided else x for x in leaves]
    flat: list[Any] = []
    for leaf, part in zip(leaves, parts, strict=True):
        flat += [leaf] if part is leaf else [part[1], *part[0].indices]
    structures = [
        None if part is leaf else part[0] for leaf, part in zip(leaves, parts, strict=True)
    ]

    def rebuild(given: list[Any]) -> Any:
        remaining, filled = iter(given), []
        for structure in structures:
            item = next(remaining)
            if structure is not None:
                indices = tuple(next(remaining) for _ in structure.indices)
                item = structure._replace(indices=indices).holding(item)
            filled.append(item)
        return _torch.tree_unflatten(filled, spec)

    return flat, rebuild


def spread(
    leaves: list[Any], spec: object, dims: Sequence[int | None] | None = None
) -> tuple[list[Any], Any, list[int | None]]:
    """Each sparse leaf is its values, and its indices follow all the other leaves.

    With `dims`, the axes of a `vmap`, only mapped leaves are spread, and `dims` is extended.
    """
    axes: list[int | None] = [0] * len(leaves) if dims is None else list(dims)
    if not holds_sparse(leaves):
        return leaves, spec, axes
    size, leaves, structures = len(leaves), list(leaves), []
    for place in range(size):
        if is_sparse(leaves[place]) and axes[place] is not None:
            if axes[place] != 0:
                raise unsupported("mapping a sparse tensor along another axis than 0", "Use 0.")
            structure, leaves[place] = split(leaves[place])
            leaves += structure.indices
            axes += [0] * len(structure.indices)
            blank: Any = (None,) * len(structure.indices)
            structures.append((place, structure._replace(indices=blank)))
    return leaves, SparseSpec(spec, size, tuple(structures)), axes


def mapped(
    leaves: list[Any], spec: Any, dims: list[int | None]
) -> tuple[list[Any], Any, list[int | None]]:
    """As `spread`, for the arguments of a `vmap`, whose samples need equally many entries."""
    if not holds_sparse(leaves):
        return leaves, spec, dims
    for leaf, dim in zip(leaves, dims, strict=True):
        if dim is not None and is_sparse(leaf) and (leaf.is_sparse or leaf.ndim < 3):
            remedy = "Map a batched CSR tensor, or map the values and use sparse.spmm."
            raise unsupported("vmap over a COO tensor, or over a sparse matrix's rows", remedy)
    return spread(leaves, spec, dims)


def gather(leaves: Sequence[Any], spec: SparseSpec) -> list[object]:
    """Undo `variables` or `spread`."""
    result, following = list(leaves[: spec.size]), iter(leaves[spec.size :])
    for place, structure in spec.structures:
        indices = tuple(next(following) if i is None else i for i in structure.indices)
        result[place] = structure._replace(indices=indices).holding(result[place])
    return result


class Packed:
    """A sparse tensor as one leaf of a tree, with stand-ins for its dense parts."""

    def __init__(self, matrix: Tensor, encode: Callable[[Tensor], Any]) -> None:
        structure, values = split(matrix)
        self.structure = structure._replace(indices=tuple(map(encode, structure.indices)))
        self.values = encode(values)

    def unpack(self, decode: Callable[[object], Tensor]) -> Tensor:
        indices = tuple(map(decode, self.structure.indices))
        return self.structure._replace(indices=indices).holding(decode(self.values))


class Reader:
    """For a tape that is replayed: takes the parts of a sparse tensor afresh."""

    def __init__(self, source: Source, positions: dict[int, int]) -> None:
        """`positions` gives the place among the tape's inputs for the `id` of each."""
        _, self.differentiable, structure, values = source
        self.places = [positions.get(id(part)) for part in (*structure.indices, values)]
        self.form = _form(structure, values)

    def __call__(self, matrix: Tensor, inputs: list[Tensor]) -> bool:
        """Fill in the inputs. False means that the tensor is not of the form traced."""
        structure, values = split(matrix, self.differentiable)
        if _form(structure, values) != self.form:
            return False
        for place, part in zip(self.places, (*structure.indices, values), strict=True):
            if place is not None:
                inputs[place] = part
        return True


def _form(structure: Structure, values: Tensor) -> list[object]:
    parts = (*structure.indices, values)
    return [structure.kind, *((x.shape, x.stride(), x.dtype) for x in parts)]


def vectors(leaves: list[Any], spec: SparseSpec) -> list[Any]:
    """Tangents or cotangents, dense or sparse, as vectors for the values of sparse tensors."""
    leaves = list(leaves)
    for place, structure in spec.structures:
        vector = leaves[place]
        if isinstance(vector, Tensor):
            if vector.shape != structure.full_shape:
                raise RuntimeError(
                    f"Mismatch in shape: a vector of shape {list(vector.shape)} belongs to a "
                    f"sparse tensor of shape {list(structure.full_shape)}"
                )
            leaves[place] = project(structure, vector)
    return leaves
