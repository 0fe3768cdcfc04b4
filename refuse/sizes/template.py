"""How the shapes and strides of a call's arguments follow from its Dims."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from refuse.errors import ShapeError
from refuse.sizes.dims import Dim, factors

Term = tuple[int, ...]  # a coefficient, and then the numbers of the Dims that it multiplies


class Geometry(NamedTuple):
    """What a plan depends on, in two parts. Calls of one `family` may share variants."""

    family: Hashable
    ranks: tuple[int, ...]
    numbers: list[int]  # each array's shape and then its strides, and last any integers


def arrays(ranks: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Where each array's shape lies among the numbers, and its strides."""
    start = 0
    for rank in ranks:
        yield slice(start, start + rank), slice(start + rank, start + 2 * rank)
        start += 2 * rank


def unused_strides(ranks: Sequence[int], numbers: Sequence[int]) -> set[int]:
    """The positions of the strides that no address depends on. Libraries put anything there."""
    return {
        position
        for shape, strides in arrays(ranks)
        for position, n in enumerate(numbers[shape], strides.start)
        if n == 1 or 0 in numbers[shape]
    }


class Template:
    """A term for each of a call's numbers. Each Dim is read from the first that it has alone."""

    def __init__(self, dims: Sequence[Dim], ranks: Sequence[int], terms: Sequence[Term]) -> None:
        self.dims, self.ranks, self.terms = tuple(dims), tuple(ranks), tuple(terms)
        self._fixed = [term[0] for term in terms]
        self._varying = [(position, k) for position, term in enumerate(terms) for k in term[1:]]
        shapes = [range(len(terms))[shape] for shape, _ in arrays(ranks)]
        positions = [position for each in (*shapes, range(len(terms))) for position in each]
        self.sources = []
        for k, dim in enumerate(dims):
            found = (x for x in positions if terms[x][1:] == (k,) and terms[x][0])
            if (source := next(found, None)) is None:
                message = f"{dim.name} appears only in products with other Dims"
                raise ShapeError(message, hint="a call must be able to read it from one axis")
            self.sources.append(source)

    @classmethod
    def of(cls, ranks: Sequence[int], numbers: Sequence[Any]) -> "Template":
        """From integers, Dims and their products."""
        dims: dict[str, Dim] = {}
        terms = []
        for parts in map(factors, numbers):
            own = [part for part in parts if isinstance(part, Dim)]
            for dim in own:
                if dims.setdefault(dim.name, dim) != dim:
                    message = f"two Dims are called {dim.name}, and their ranges differ"
                    raise ShapeError(message, hint="use one Dim for both, or two names")
            times = math.prod(part for part in parts if not isinstance(part, Dim))
            terms.append((times, *(list(dims).index(dim.name) for dim in own)))
        return cls(list(dims.values()), ranks, terms)

    def numbers(self, dims: Sequence[int]) -> list[int]:
        numbers = self._fixed.copy()
        for position, k in self._varying:
            numbers[position] *= dims[k]
        return numbers

    def read(self, numbers: Sequence[int]) -> list[int]:
        return [numbers[source] // self._fixed[source] for source in self.sources]

    def match(self, numbers: list[int]) -> list[int] | None:
        """The Dims of a call, if it fits."""
        dims = self.read(numbers)
        for dim, n in zip(self.dims, dims, strict=True):
            if not dim.min <= n <= dim.max or n % dim.multiple_of:
                return None
        return dims if self.numbers(dims) == numbers or not self.misfits(numbers) else None

    def misfits(self, numbers: Sequence[int]) -> list[int]:
        """The positions at which a call differs from what its Dims give."""
        unused = unused_strides(self.ranks, numbers)
        pairs = enumerate(zip(self.numbers(self.read(numbers)), numbers, strict=True))
        return [k for k, (wanted, given) in pairs if wanted != given and k not in unused]
