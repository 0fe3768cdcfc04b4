"""Automatic dynamic shapes: guessing a function's Dims from the calls that it has had.

A number that has changed becomes a Dim, and numbers that have always been equal share one. A wrong
guess costs only a plan, since a call that does not fit the template gets a wider one.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from refuse.index import by_stride, dense_strides
from refuse.sizes.dims import LARGEST, Dim
from refuse.sizes.template import Geometry, Template, arrays

Numbers = Sequence[int]


def form_of(geometry: Geometry) -> Hashable:
    """Calls are compared only if their arrays lie alike, as one kernel would suit them badly."""
    _, ranks, numbers = geometry
    form: list[Any] = [(n > 0, n < 0) for n in numbers[2 * sum(ranks) :]]  # the integers' signs
    for shape, strides in ((numbers[a], numbers[b]) for a, b in arrays(ranks)):
        used = {axis: strides[axis] for axis, n in enumerate(shape) if n > 1}
        order = by_stride([abs(used.get(axis, 0)) for axis in range(len(shape))])
        odd = tuple((axis, stride < 0) for axis, stride in used.items() if stride <= 0)
        gapless = dense_strides(shape, order)
        has_gaps = any(stride != gapless[axis] for axis, stride in used.items())
        form.append((*order, odd, has_gaps, min(map(abs, used.values()), default=1) == 1))
    return tuple(form)


def propose(ranks: Sequence[int], calls: Sequence[Numbers], names: Sequence[str]) -> Template:
    """The narrowest template that fits all these calls, which have one form."""
    known: dict[tuple[int, ...], Dim] = {}

    def number(values: Sequence[int], name: str) -> Any:
        if len(set(values)) == 1:
            return values[0]
        if any(dim.name == name for dim in known.values()):
            name += f"#{len(known)}"
        dim = known.setdefault(tuple(map(abs, values)), Dim(ascii(name)[1:-1], max=LARGEST))
        return dim if values[0] > 0 else -1 * dim

    columns = list(zip(*calls, strict=True))
    numbers: list[Any] = []
    for name, (shape, strides) in zip(names, arrays(ranks), strict=False):
        sizes = [number(x, f"{name}.shape[{axis}]") for axis, x in enumerate(columns[shape])]
        numbers += sizes + _strides(sizes, columns[shape], columns[strides], number, name)
    integers = columns[len(numbers) :]
    return Template.of(ranks, numbers + [number(x, f"n{k}") for k, x in enumerate(integers)])


def _strides(
    sizes: list[Any], shapes: Sequence[Numbers], strides: Sequence[Numbers], number: Any, name: str
) -> list[Any]:
    """Where an axis follows on a faster one without a gap, its stride is a product of sizes."""
    seen = [  # for each axis, its stride in the calls where that mattered
        {call: stride for call, stride in enumerate(own) if shape[call] > 1}
        for shape, own in zip(shapes, strides, strict=True)
    ]
    found: dict[int, Any] = {}
    gapless: Any = 1
    values = [1] * len(shapes[0]) if shapes else []  # of `gapless`, in each call
    while waiting := [axis for axis in reversed(range(len(sizes))) if axis not in found]:
        following = (k for k in waiting if all(abs(x) == values[j] for j, x in seen[k].items()))
        axis = next(following, None)
        if axis is None:
            axis = min(waiting, key=lambda k: max(map(abs, seen[k].values())))
            last = [*seen[axis].values()][-1]
            if last == 0:
                found[axis] = 0
                continue
            values = [abs(seen[axis].get(call, last)) for call in range(len(values))]
            gapless = number(values, f"{name}.strides[{axis}]")
        found[axis] = -1 * gapless if min(seen[axis].values(), default=1) < 0 else gapless
        gapless = gapless * sizes[axis]
        values = [stride * n for stride, n in zip(values, shapes[axis], strict=True)]
    return [found[axis] for axis in range(len(sizes))]
