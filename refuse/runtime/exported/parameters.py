"""What an exported function takes, and saying how a call differs from that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from refuse.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from refuse.runtime import arrays, trees
from refuse.runtime.arguments import FLOATS
from refuse.runtime.exported.literals import literal, value_of
from refuse.sizes.dims import Dim
from refuse.sizes.template import Template, arrays as places

Record = dict[str, Any]

_SEEN = "the function may have gone through them in turn when it was exported"


class Order(NamedTuple):
    """Which of a call's arrays and floats is each of the file's."""

    arrays: list[int]
    floats: list[int]


@dataclass
class _Numbered:
    value: Any
    number: int  # among the call's arrays, or its floats


class Parameters:
    def __init__(self, manifest: Record) -> None:
        self.function, self.positional = manifest["name"], manifest["positional"]
        self.arguments: Record = manifest["arguments"]
        self.gathered: list[str] = manifest.get("gathered", [])
        self.arrays: list[Record] = manifest["arrays"]
        self.names = [x["name"] for x in self.arrays]
        self.floats: list[str] = manifest["floats"]
        dims = [Dim(**dim) for dim in manifest["dims"]]
        terms = [tuple(term) for x in self.arrays for term in (*x["shape"], *x["strides"])]
        self.template = Template(dims, [len(x["shape"]) for x in self.arrays], terms)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Order:
        """Check all but the sizes. Keywords may come in any order that the function cannot see."""
        named = [*zip(self.positional, args, strict=False), *kwargs.items()]
        names = [name for name, _ in named] + ["..." for _ in args[len(self.positional) :]]
        if sorted(names) != sorted(self.arguments):
            takes, got = ", ".join(self.arguments), ", ".join(names)
            raise DTypeError(f"{self.function} takes ({takes}), and got ({got})")
        if [name for name in kwargs if name in self.gathered] != self.gathered:
            raise ArgumentError(f"the keywords {self.gathered} must come in that order", hint=_SEEN)
        array_numbers, float_numbers = count(), count()

        def numbered(value: Any, _: str) -> Any:
            if type(value) in FLOATS:
                return _Numbered(value, next(float_numbers))
            return _Numbered(value, next(array_numbers) if arrays.is_array(value) else -1)

        given = {name: trees.map_leaves(numbered, x, is_leaf=trees.is_record) for name, x in named}
        order = Order([], [])
        for name, wanted in self.arguments.items():
            for path, record, leaf in _leaves(wanted, given[name], name):
                self._check(path, record, leaf, order)
        return order

    def _check(self, path: str, wanted: Record, given: Any, order: Order) -> None:
        value = given.value if isinstance(given, _Numbered) else given
        kind = type(value).__name__
        if "array" in wanted:
            if not arrays.is_array(value):
                raise DTypeError(f"{path} must be an array, and has type {kind}")
            record, array = self.arrays[wanted["array"]], _described(value)
            if (dtype := array.dtype.name) != record["dtype"]:
                raise DTypeError(f"{path} has dtype {dtype}, and must have {record['dtype']}")
            if (rank := len(array.shape)) != len(record["shape"]):
                shape = ", ".join(map(self._spelled, record["shape"]))
                message = f"{path} has rank {rank}, and must have rank {len(record['shape'])}"
                raise ShapeError(f"{message}, with shape ({shape})")
            order.arrays.append(given.number)
        elif "float" in wanted:
            if kind != wanted["float"]:
                raise DTypeError(f"{path} must be a {wanted['float']}, and has type {kind}")
            order.floats.append(given.number)
        elif not _equals(value, wanted["constant"]):
            raise ArgumentError(
                f"{path} must be {value_of(wanted['constant'])!r}, as it was when {self.function} "
                f"was exported, and is {value!r}",
                hint="only arrays and floats can change",
            )

    def dims(self, numbers: list[int]) -> list[int]:
        """The Dims of a call whose arrays have the right ranks."""
        template = self.template
        if (found := template.match(numbers)) is not None:
            return found
        dims = template.read(numbers)
        for dim, n, source in zip(template.dims, dims, template.sources, strict=True):
            is_whole = n * template.terms[source][0] == numbers[source]
            if not (is_whole and dim.min <= n <= dim.max) or n % dim.multiple_of:
                wanted = self._spelled(template.terms[source])
                subject = wanted if wanted == dim.name else f"it must be {wanted}, where {dim.name}"
                message = f"{self._said(source, numbers)}, and {subject} must be {dim.range}"
                raise ShapeError(message, hint="export it again with a Dim that allows this")
        position = min(template.misfits(numbers), key=lambda k: self._place(k)[0] == "stride")
        term, right = template.terms[position], template.numbers(dims)[position]
        message = f"{self._said(position, numbers)}, and must have {right:,}"
        if self._place(position)[0] == "stride":
            hint = "pass a copy that is laid out as at export, or export with these strides"
            raise ArgumentError(message, hint=hint)
        if len(term) > 1:
            sources = (self._said(template.sources[k], numbers) for k in term[1:])
            message += f": it is {self._spelled(term)}, and {' and '.join(sources)}"
        raise ShapeError(message)

    def describe(self, dims: Sequence[int]) -> str:
        """As in "rows = 3 (axis 0 of x)"."""
        known = zip(self.template.dims, dims, self.template.sources, strict=False)
        return " and ".join(f"{dim.name} = {n:,} ({self._place(k)[1]})" for dim, n, k in known)

    def _spelled(self, term: Sequence[int]) -> str:
        names = [self.template.dims[k].name for k in term[1:]]
        return "*".join(names if names and term[0] == 1 else [str(term[0]), *names])

    def _place(self, position: int) -> tuple[str, str]:
        for name, (shape, strides) in zip(self.names, places(self.template.ranks), strict=True):
            if position < strides.stop:
                what, own = ("size", shape) if position < shape.stop else ("stride", strides)
                return what, f"axis {position - own.start} of {name}"
        raise AssertionError(position)

    def _said(self, position: int, numbers: Sequence[int]) -> str:
        what, axis = self._place(position)
        return f"{axis} has {what} {numbers[position]:,}"


def _leaves(wanted: Record, given: Any, path: str) -> Iterator[tuple[str, Record, Any]]:
    """Each leaf of the file's nest, with what the call has in its place."""
    if "dict" in wanted:
        items = {value_of(key): item for key, item in wanted["dict"]}
        if not isinstance(given, dict) or given.keys() != items.keys():
            raise ArgumentError(f"{path} must be a dict with the keys {list(items)}")
        if list(given) != list(items):
            raise ArgumentError(f"{path} must have its keys in the order {list(items)}", hint=_SEEN)
    elif "list" in wanted or "tuple" in wanted:
        kind = list if "list" in wanted else tuple
        items = dict(enumerate(wanted[kind.__name__]))
        if not isinstance(given, kind) or len(given) != len(items):
            raise ArgumentError(f"{path} must be a {kind.__name__} of length {len(items)}")
        fields: list[str] = wanted.get("fields", [])
        if fields and list(getattr(given, "_fields", fields)) != fields:
            raise ArgumentError(f"{path} must have the fields {fields}, in that order")
    else:
        yield path, wanted, given
        return
    for key, item in items.items():
        yield from _leaves(item, given[key], f"{path}[{key!r}]")


def _described(array: Any) -> Any:
    """What has its shape and dtype. A NumPy array may have one that `info_of` refuses."""
    return array if arrays.library_of(array) is arrays.NUMPY else arrays.info_of(array)


def _equals(value: Any, stored: Any) -> bool:
    try:
        return repr(literal(value)) == repr(stored)  # which tells 1 from True
    except UnsupportedError:
        return False
