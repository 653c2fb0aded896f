"""Straight-line scalar code, in which equal statements are merged as they are written."""

import math

import torch

from jetfold._graph import Number

TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "mask",
}
"""`prelude.cpp` defines these, as scalars or as vectors of points."""
ZERO = 0
"""The variable that stands for a seed's zero. It is zero by structure, so its products are too."""
_MOST_STATEMENTS = 30_000


class Declined(Exception):
    """The graph has something that is not written out here, or too much of it."""


class Statements:
    """Variables are numbered. Each has a type, a format for its expression, and arguments."""

    def __init__(self) -> None:
        self.lines: list[tuple[str, str, tuple[int, ...]]] = [("", "", ())]
        self.values: dict[int, Number] = {ZERO: 0}
        """Of the variables that are constants."""
        self._known: dict[tuple[str, str, tuple[int, ...]], int] = {}

    def new(self, dtype: torch.dtype, expression: str, *args: int) -> int:
        line = TYPES[dtype], expression, args
        if line not in self._known:
            if len(self.lines) > _MOST_STATEMENTS:
                raise Declined
            self._known[line] = len(self.lines)
            self.lines.append(line)
        return self._known[line]

    def constant(self, dtype: torch.dtype, value: Number) -> int:
        assert not isinstance(value, complex)
        if dtype is torch.bool:
            text = str(bool(value)).lower()
        elif not dtype.is_floating_point:
            text = f"{int(value) % 2**64}ULL"
        elif math.isfinite(value):
            text = float(value).hex()
        else:
            text = "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
        variable = self.new(dtype, f"all_{TYPES[dtype]}({text})")
        self.values[variable] = value
        return variable

    def typed(self, dtype: torch.dtype, x: int) -> int:
        return self.constant(dtype, 0) if x == ZERO else x

    def call(self, dtype: torch.dtype, expression: str, *args: int) -> int:
        """As `new`, where all arguments have the result's type."""
        return self.new(dtype, expression, *(self.typed(dtype, x) for x in args))

    def add(self, dtype: torch.dtype, a: int, b: int) -> int:
        if a == ZERO or b == ZERO:
            return a or b
        if self.values.get(a) == 0 or self.values.get(b) == 0:
            return a if self.values.get(b) == 0 else b
        return self.new(dtype, "{} | {}" if dtype is torch.bool else "{} + {}", *sorted((a, b)))

    def sub(self, dtype: torch.dtype, a: int, b: int) -> int:
        if b == ZERO:
            return a
        return self.neg(dtype, b) if a == ZERO else self.new(dtype, "{} - {}", a, b)

    def neg(self, dtype: torch.dtype, x: int) -> int:
        return x and self.new(dtype, "-{}", x)

    def mul(self, dtype: torch.dtype, a: int, b: int) -> int:
        if a == ZERO or b == ZERO:
            return ZERO
        if self.values.get(a) == 1 or self.values.get(b) == 1:
            return a if self.values.get(b) == 1 else b
        return self.new(dtype, "{} & {}" if dtype is torch.bool else "{} * {}", *sorted((a, b)))

    def div(self, dtype: torch.dtype, a: int, b: int) -> int:
        return a and self.call(dtype, "{} / {}", a, b)

    def compare(self, dtype: torch.dtype, relation: str, a: int, b: int) -> int:
        operands = (self.typed(dtype, x) for x in (a, b))
        return self.new(torch.bool, f"truth({{}} {relation} {{}})", *operands)

    def where(self, dtype: torch.dtype, mask: int, a: int, b: int) -> int:
        if a == b:
            return a
        mask = self.typed(torch.bool, mask)
        return self.new(dtype, "choose({}, {}, {})", mask, *(self.typed(dtype, x) for x in (a, b)))

    def text(self, results: list[int]) -> list[str]:
        """The statements that some variables need."""
        needed = set(results)
        for variable in range(max(needed, default=0), 0, -1):
            if variable in needed:
                needed.update(self.lines[variable][2])
        lines = [(variable, *self.lines[variable]) for variable in sorted(needed)]
        return [
            f"const {type} v{variable} = {expression.format(*(f'v{x}' for x in args))};"
            for variable, type, expression, args in lines
        ]
