"""Counts what a piece of code asks of PyTorch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Observer(TorchDispatchMode):
    """Lists the operations run, and the elements of each dense tensor that they allocate."""

    def __init__(self):
        super().__init__()
        self.names = []
        self.allocations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.append(func.overloadpacket.__name__)
        given = {tensor.untyped_storage().data_ptr() for tensor in _dense((args, kwargs))}
        for tensor in _dense(result):
            if tensor.untyped_storage().data_ptr() not in given:
                self.allocations.append(tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


def _dense(tree):
    tensors = [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.layout == torch.strided]
    return [x for x in tensors if not x._is_zerotensor()]
