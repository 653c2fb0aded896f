"""Values on demand: when Python asks for one, run as much of the tape as it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._tracing.tape import NUMBERS, Entry, Input, Job, Meta, Number, Staged, Tape, meta_of

if TYPE_CHECKING:
    from jetfold._tracing.trace import Trace


class Values:
    """Ordinary steps are replayed on PyTorch's kernels. A transform is cut out and compiled."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.computed: dict[int, Any] = {}
        self.heavy: list[int] = []
        self._producers: list[tuple[Entry, int]] = []
        self._indexed = 0

    def producer(self, value: int) -> tuple[Entry, int]:
        """The entry that defines a value, and the first value that it defines."""
        if value >= len(self._producers):
            producers = self._producers
            for entry in self.trace.entries[self._indexed :]:
                producers += [(entry, len(producers))] * entry[0].count
            self._indexed = len(self.trace.entries)
        return self._producers[value]

    def forget_aliases(self, storage: int) -> None:
        for value, tensor in self.computed.items():
            if isinstance(tensor, Tensor) and _torch.storage_id(tensor) == storage:
                self.computed[value] = tensor.clone()

    def of(self, target: int) -> Tensor:
        result: Tensor = self.read(target, lambda value: value)
        return result

    @_torch.hidden_from_dynamo
    def read(self, target: int, reader: Callable[[Tensor], Any]) -> Any:
        """What a function gives for a value. It runs outside the trace."""
        computed, pending = self.computed, [target]
        self.producer(target)
        with _torch.Suspended():
            while pending:
                if pending[-1] in computed:
                    pending.pop()
                else:
                    pending += self._attempt(pending[-1])
            return reader(computed[target])

    def _attempt(self, value: int) -> Sequence[int]:
        """Compute a value, or name the values that must come first."""
        (step, operands), first = self._producers[value]
        computed, kind = self.computed, type(step)
        if kind is Input:
            tensor = self.trace.tensors[value]
            computed[value] = tensor.detach() if self.trace.flags[value] else tensor  # or a literal
            return ()
        if kind is Number:
            computed[value] = self.trace.numbers[value]
            return ()
        results = None
        if kind is not Staged:
            operands = step.needs(operands)
            if missing := [operand for operand in operands if operand not in computed]:
                return missing
            results = step.replay([computed[operand] for operand in operands])
        if results is None:
            inside, outside = self._region(first)
            if missing := [operand for operand in outside if operand not in computed]:
                return missing
            with torch.no_grad():
                results = self.trace.run(self._job(inside, outside))
        computed.update(enumerate(results, first))
        if step.heavy:
            self.heavy += range(first, first + step.count)
        return ()

    def _region(self, last: int) -> tuple[list[int], list[int]]:
        """The entries (by first value) that one entry transforms, and the values that they read."""
        start, inside, outside = last, set(), {last}
        while reached := [value for value in outside if value >= start]:
            outside.difference_update(reached)
            while reached:
                (step, operands), first = self.producer(reached.pop())
                if first not in inside:
                    inside.add(first)
                    start = min([start, *step.sources(operands)])
                    reached += [operand for operand in operands if operand >= start]
                    outside.update(operand for operand in operands if operand < start)
        return sorted(inside), sorted(outside)

    def _job(self, inside: list[int], outside: list[int]) -> Job:
        entries: list[Entry] = []
        tensors, numbers, mapped = [], [], False
        renumbered = {value: index for index, value in enumerate(outside)}
        for value in outside:
            given = self.computed[value]
            if isinstance(given, Tensor):
                meta: Meta = meta_of(given)
                entries.append((Input(meta), ()))
                tensors.append(given)
            else:
                entries.append((NUMBERS[type(given)], ()))
                numbers.append(given)
        for first in inside:
            step, operands = self.producer(first)[0]
            entries.append((step, tuple(renumbered[operand] for operand in operands)))
            outputs = tuple(range(len(renumbered), len(renumbered) + step.count))
            renumbered.update(enumerate(outputs, first))
            if isinstance(step, Input):
                tensors.append(self.trace.tensors[first].detach())
                mapped |= step.mapped
            elif isinstance(step, Number):
                numbers.append(self.trace.numbers[first])
        size = self.trace.size if mapped else None
        return Job(Tape(tuple(entries), outputs), tensors, tuple(numbers), size)
