"""LU factors with partial pivoting, and what follows from them, for one tiny matrix.

The lanes of a vector may pivot differently, so rows are exchanged by selection and not by a branch.
The factors and pivots are laid out as LAPACK's are.
"""

from typing import NamedTuple

import torch

from jetfold._backends.scalars.statements import Statements

Matrix = list[list[int]]
"""Rows of variables."""


class Factors(NamedTuple):
    packed: Matrix
    pivots: list[int]
    """For each step, the row that it was exchanged with, counted from 1."""


def _exchanged(code: Statements, dtype: torch.dtype, rows: Matrix, k: int, pivot: int) -> Matrix:
    rows = list(rows)
    for i in range(k + 1, len(rows)):
        chosen = code.compare(torch.int32, "==", pivot, code.constant(torch.int32, i + 1))
        pairs = list(zip(rows[k], rows[i], strict=True))
        rows[k] = [code.where(dtype, chosen, b, a) for a, b in pairs]
        rows[i] = [code.where(dtype, chosen, a, b) for a, b in pairs]
    return rows


def _minus(
    code: Statements, dtype: torch.dtype, row: list[int], factor: int, other: list[int]
) -> list[int]:
    pairs = zip(row, other, strict=True)
    return [code.sub(dtype, a, code.mul(dtype, factor, b)) for a, b in pairs]


def factor(code: Statements, dtype: torch.dtype, rows: Matrix) -> Factors:
    pivots = []
    for k in range(len(rows)):
        pivot, largest = code.constant(torch.int32, k + 1), code.call(dtype, "abs_({})", rows[k][k])
        for i in range(k + 1, len(rows)):
            size = code.call(dtype, "abs_({})", rows[i][k])
            larger = code.compare(dtype, ">", size, largest)
            pivot = code.where(torch.int32, larger, code.constant(torch.int32, i + 1), pivot)
            largest = code.where(dtype, larger, size, largest)
        pivots.append(pivot)
        rows = _exchanged(code, dtype, rows, k, pivot)
        singular = code.compare(dtype, "==", largest, code.constant(dtype, 0))
        divisor = code.where(dtype, singular, code.constant(dtype, 1), rows[k][k])
        for i in range(k + 1, len(rows)):
            multiple = code.div(dtype, rows[i][k], divisor)
            rest = _minus(code, dtype, rows[i][k + 1 :], multiple, rows[k][k + 1 :])
            rows[i] = [*rows[i][:k], multiple, *rest]
    return Factors(rows, pivots)


def status(code: Statements, dtype: torch.dtype, packed: Matrix) -> int:
    """The first pivot that is zero, counted from 1, or else 0."""
    found = code.constant(torch.int32, 0)
    for k in reversed(range(len(packed))):
        zero = code.compare(dtype, "==", packed[k][k], code.constant(dtype, 0))
        found = code.where(torch.int32, zero, code.constant(torch.int32, k + 1), found)
    return found


def signed_diagonal(code: Statements, dtype: torch.dtype, factors: Factors) -> list[int]:
    """Numbers whose product is the determinant. Each exchange of rows changes a sign."""
    diagonal = []
    for k, pivot in enumerate(factors.pivots):
        unmoved = code.compare(torch.int32, "==", pivot, code.constant(torch.int32, k + 1))
        entry = factors.packed[k][k]
        diagonal.append(code.where(dtype, unmoved, entry, code.neg(dtype, entry)))
    return diagonal


def solve(
    code: Statements, dtype: torch.dtype, factors: Factors, b: Matrix, adjoint: bool
) -> Matrix:
    """A⁻¹ B, or A⁻ᵀ B. With A = P L U, the transpose is Uᵀ Lᵀ Pᵀ."""
    size, b, exchanges = len(b), list(b), list(enumerate(factors.pivots))
    packed = list(map(list, zip(*factors.packed, strict=True))) if adjoint else factors.packed

    def substitute(order: list[int], unit: bool) -> None:
        for done, i in enumerate(order):
            for j in order[:done]:
                b[i] = _minus(code, dtype, b[i], packed[i][j], b[j])
            b[i] = b[i] if unit else [code.div(dtype, x, packed[i][i]) for x in b[i]]

    for k, pivot in () if adjoint else exchanges:
        b = _exchanged(code, dtype, b, k, pivot)
    substitute(list(range(size)), unit=not adjoint)
    substitute(list(reversed(range(size))), unit=adjoint)
    for k, pivot in reversed(exchanges) if adjoint else ():
        b = _exchanged(code, dtype, b, k, pivot)
    return b
