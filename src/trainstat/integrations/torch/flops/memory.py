"""The FLOPs of work that was watched, by the shapes of its inputs."""

from collections.abc import Hashable
from itertools import combinations_with_replacement, islice
from math import gcd, prod
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainstat.tracking.batch_size import fields_of

MAX_SIGNATURES = 8192
_MAX_PARTS = 256  # of a call's arguments
_MAX_SETTINGS = 8  # values of an argument, beyond which it is taken for a step's number or the like
_MAX_VARIABLES = 4
_PROOFS = 8  # counts that a polynomial must predict exactly before it is trusted
_REACH = 1.25  # of a polynomial, beyond the sizes that were watched

Sizes = tuple[int, ...]


class Signature(NamedTuple):
    kind: Hashable  # all but the sizes
    sizes: Sizes


def signature_of(what: Hashable, values: Any) -> Signature:
    """Numbers are left out: `what` has those that may change the work."""
    kind: list[Hashable] = [what]
    sizes: list[int] = []
    others: list[int] = []  # of lists and arrays, which beside a tensor are mostly metadata
    queue = [*values]
    for value in islice(queue, _MAX_PARTS):
        if isinstance(value, Tensor):
            kind.append(value.requires_grad)
            sizes += (-1,) if value.is_nested else (*value.shape, -1)
        elif value is None or isinstance(value, bool):
            kind.append(value)
        elif isinstance(value, list | tuple):
            others.append(len(value))
            queue += value[:_MAX_PARTS]
        elif type(value).__name__ == "ndarray":
            others += value.shape
        elif not isinstance(value, nn.Module | type):
            parts = value if isinstance(value, dict) else getattr(value, "__dict__", value)
            queue += (part for _, part in islice(fields_of(parts), _MAX_PARTS))
    sizes = sizes or others
    return Signature((*kind, len(sizes)), tuple(sizes))


def settings_of(values: Any, seen: dict[int, set[object]]) -> tuple[Hashable, bool]:
    """The numbers and words among a call's arguments, which may say how much work it does.

    `seen` gathers each argument's values. The flag says that one has now had too many to be kept.
    """
    settings, has_dropped = [], False
    for at, value in enumerate(values):
        if type(value) in (int, float, str) and len(seen.setdefault(at, set())) <= _MAX_SETTINGS:
            seen[at].add(value)
            settings.append((at, value))
            has_dropped |= len(seen[at]) > _MAX_SETTINGS
    return tuple(settings), has_dropped


class Memory:
    def __init__(self) -> None:
        self._counts: dict[Signature, int] = {}
        self._polynomials: dict[Hashable, Polynomial] = {}

    def __contains__(self, signature: Signature) -> bool:
        return signature in self._counts

    def recall(self, signature: Signature) -> int | None:
        flops = self._counts.get(signature)
        if flops is None and (polynomial := self._polynomials.get(signature.kind)):
            flops = polynomial.at(signature.sizes)
        return flops

    def learn(self, signature: Signature, flops: int) -> None:
        if signature not in self._counts:
            if len(self._counts) >= MAX_SIGNATURES:
                self.clear()
            self._counts[signature] = flops
            self._polynomials.setdefault(signature.kind, Polynomial()).add(signature.sizes, flops)

    def clear(self) -> None:
        self._counts.clear()
        self._polynomials.clear()


class Polynomial:
    """The FLOPs of most models are one, of degree three at most, in the sizes that change.

    Each count is a linear equation for its coefficients. If a new point's terms are a combination
    of the known points', its count is the same combination of theirs.
    """

    def __init__(self) -> None:
        self._points: list[tuple[Sizes, int]] = []
        self._variables: list[int] = []  # one position for each group of sizes that move together
        self._rows: list[tuple[int, list[int]]] = []  # the equations, each with its pivot
        self._ranges: list[tuple[int, int]] = []
        self._proofs, self._is_refuted = 0, False

    def at(self, sizes: Sizes) -> int | None:
        if self._is_refuted or self._proofs < _PROOFS:
            return None
        for size, (low, high) in zip(sizes, self._ranges, strict=True):
            if not (low == size or low / _REACH <= size <= high * _REACH):
                return None
        return self._predict(sizes)

    def add(self, sizes: Sizes, flops: int) -> None:
        if self._is_refuted:
            return
        ranges = zip(sizes, self._ranges or [(size, size) for size in sizes], strict=True)
        self._ranges = [(min(size, low), max(size, high)) for size, (low, high) in ranges]
        if (predicted := self._predict(sizes)) is not None:
            self._proofs, self._is_refuted = self._proofs + 1, predicted != flops
            return
        self._points.append((sizes, flops))
        self._proofs, columns = 0, zip(*(sizes for sizes, _ in self._points), strict=True)
        moves = {tuple(x - column[0] for x in column): at for at, column in enumerate(columns)}
        variables = sorted(at for move, at in moves.items() if any(move))
        if len(variables) > _MAX_VARIABLES:
            self._is_refuted = True
            return
        if variables != self._variables:
            self._variables, self._rows = variables, []
        for point in self._points[-1:] if self._rows else self._points:
            row = self._reduce(*point, 0)
            if pivots := [at for at, term in enumerate(row[:-2]) if term]:
                self._rows.append((pivots[0], row))

    def _predict(self, sizes: Sizes) -> int | None:
        *terms, flops, scale = self._reduce(sizes, 0, -1)
        return None if any(terms) else flops // scale

    def _reduce(self, sizes: Sizes, flops: int, scale: int) -> list[int]:
        """Gaussian elimination in integers. The last item follows how the row was scaled."""
        values = [1, *(sizes[at] for at in self._variables)]
        row = [*map(prod, combinations_with_replacement(values, 3)), *sizes, flops, scale]
        for pivot, known in self._rows:
            if factor := row[pivot]:
                row = [x * known[pivot] - y * factor for x, y in zip(row, known, strict=True)]
        divisor = gcd(*row) or 1
        return [x // divisor for x in row]
