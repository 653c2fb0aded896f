"""PyTorch's pytrees, with which users register their own containers."""

from collections.abc import Callable
from typing import Any

from jetfold._torch.release import required

with required():
    from torch.utils import _pytree as pytree

    broadcast_prefix: Callable[..., list[Any] | None] = pytree._broadcast_to_and_flatten

tree_flatten: Callable[[Any], tuple[list[Any], Any]] = pytree.tree_flatten
tree_unflatten: Callable[[Any, Any], Any] = pytree.tree_unflatten
tree_map: Callable[..., Any] = pytree.tree_map
