"""Values on demand: when Python asks for one, run as much of the tape as it needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jetfold import _torch
from jetfold._autodiff.staged import JACOBIAN, MAPPED, PULL
from jetfold._tracing.recording import Recording
from jetfold._tracing.tape import NUMBERS, Entry, Input, Job, Meta, Number, Staged, Tape, meta_of

_MOST_BYPASSES = 3
"""Each read that bypasses a transform's results runs the transform again. After so many, they are
computed and kept."""


class Values:
    """Ordinary steps are replayed on PyTorch's kernels. A transform is cut out and compiled."""

    def __init__(self, trace: Recording) -> None:
        self.trace = trace
        self.computed: dict[int, Any] = {}
        self.heavy: list[int] = []
        self._producers: list[tuple[Entry, int]] = []
        self._indexed = 0
        self._bypassed = Counter[int]()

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
            while target not in computed:
                if pending[-1] in computed:
                    pending.pop()
                else:
                    pending += self._attempt(pending[-1], target)
            return reader(computed[target])

    def _attempt(self, value: int, target: int) -> Sequence[int]:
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
            if (
                self._is_worth_bypassing(inside)
                and (rest := self._bypass(first, target)) is not None
            ):
                return rest
            if missing := [operand for operand in outside if operand not in computed]:
                return missing
            results = self._run(inside, outside, range(first, first + step.count))
        computed.update(enumerate(results, first))
        if step.heavy:
            self.heavy += range(first, first + step.count)
        return ()

    def _is_worth_bypassing(self, inside: Sequence[int]) -> bool:
        """Whether a region gives per-sample gradients by a tensor that the samples share.

        Those may not fit in memory, and a program that also holds their uses need not form them.
        """
        *entries, (last, _) = (self.producer(first)[0] for first in inside)
        if not (type(last) is Staged and last.op is MAPPED):
            return False
        return self._bypassed[inside[-1]] < _MOST_BYPASSES and any(
            not self.trace.flags[variable] & self.trace.closed
            for step, operands in entries
            if type(step) is Staged and step.op in (PULL, JACOBIAN)
            for variable in step.sources(operands)
        )

    def _bypass(self, start: int, target: int) -> list[int] | None:
        """Compute the target by one program from `start` on, or name the values that come first.

        It also keeps the heavy values on the way. `None` means that it cannot be done.
        """
        inside, outside, wanted, pending = set[int](), set[int](), {target}, [target]
        while pending:
            value = pending.pop()
            (step, operands), first = self.producer(value)
            if value < start or value in self.computed or type(step) in (Input, Number):
                outside.add(value)
            elif first not in inside:
                if step.needs(operands) != operands:  # its other operands may have no values
                    return None
                entries, read = self._region(first)
                inside.update(entries)
                pending += read
                wanted.update(range(first, first + step.count) if step.heavy else ())
        given = sorted(value for value in outside if self.producer(value)[1] not in inside)
        if missing := [value for value in given if value not in self.computed]:
            return missing
        self._bypassed[start] += 1
        outputs = sorted(wanted)
        self.computed.update(zip(outputs, self._run(sorted(inside), given, outputs), strict=True))
        self.heavy += [value for value in outputs if self.producer(value)[0][0].heavy]
        return []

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

    def _run(
        self, inside: list[int], outside: list[int], outputs: Sequence[int]
    ) -> Sequence[Tensor]:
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
            renumbered.update(
                enumerate(range(len(renumbered), len(renumbered) + step.count), first)
            )
            if isinstance(step, Input):
                tensors.append(self.trace.tensors[first].detach())
                mapped |= step.mapped
            elif isinstance(step, Number):
                numbers.append(self.trace.numbers[first])
        size = self.trace.size if mapped else None
        tape = Tape(tuple(entries), tuple(renumbered[value] for value in outputs))
        with torch.no_grad():
            return self.trace.run(Job(tape, tensors, tuple(numbers), size))
