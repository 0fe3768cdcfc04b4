"""Python's plain values, and nests of them, as JSON. `docs/format.md` gives the spelling."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from refuse.dtypes import SHORT_NAMES, DType
from refuse.errors import UnsupportedError
from refuse.runtime.trees import Hollow, is_record
from refuse.sizes.formulas import Ref

DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in SHORT_NAMES}
_TYPES: dict[str, type] = {"bool": bool, "int": int, "float": float}
_TYPES |= {f"numpy.{name}": dtype.type for name, dtype in DTYPES.items()}


def literal(value: Any, what: str = "a value") -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is Ref:
        return {"value": value.slot}
    if kind is float:
        return {"float": "-nan" if value != value and np.signbit(value) else repr(value)}
    if kind is tuple:
        return {"tuple": [literal(item, what) for item in value]}
    if isinstance(value, np.generic) and value.dtype in SHORT_NAMES:
        return {"scalar": [value.dtype.name, literal(value.item())]}
    if isinstance(value, np.dtype) and value in SHORT_NAMES:
        return {"dtype": value.name}
    for name, known in _TYPES.items():
        if value is known:
            return {"type": name}
    raise UnsupportedError(
        f"{what} is a {kind.__name__}, which a file cannot hold",
        hint="use arrays, numbers, strings, dtypes or None, or let the function capture it",
    )


def value_of(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    return _READERS[kind](content)


_READERS: dict[str, Callable[[Any], Any]] = {
    "value": Ref,
    "float": float,
    "tuple": lambda items: tuple(map(value_of, items)),
    "scalar": lambda pair: DTYPES[pair[0]].type(value_of(pair[1])),
    "dtype": DTYPES.__getitem__,
    "type": _TYPES.__getitem__,
}


def nest(tree: Any, leaf: Callable[[Any, str], Any], path: str = "") -> Any:
    """Tuples, lists and dicts, with `leaf(value, path)` for all else."""
    if isinstance(tree, dict):
        pairs = ((key, nest(item, leaf, f"{path}[{key!r}]")) for key, item in tree.items())
        return {"dict": [[literal(key, f"a key of {path}"), item] for key, item in pairs]}
    if is_record(tree) or type(tree) is Hollow:
        kind = tree.kind if type(tree) is Hollow else type(tree)
        raise UnsupportedError(
            f"{path} is a {kind.__name__}, which a file cannot hold",
            hint="use a named tuple or a dict in place of a dataclass, or capture it",
        )
    if not isinstance(tree, tuple | list):
        return leaf(tree, path)
    items = [nest(item, leaf, f"{path}[{k}]") for k, item in enumerate(tree)]
    if hasattr(tree, "_fields"):
        return {"tuple": items, "name": type(tree).__name__, "fields": list(tree._fields)}
    return {"tuple" if isinstance(tree, tuple) else "list": items}


def skeleton(data: Any) -> Any:
    """A nest whose leaves are None."""
    if data is None:
        return None
    if "dict" in data:
        return {value_of(key): skeleton(item) for key, item in data["dict"]}
    if "list" in data:
        return list(map(skeleton, data["list"]))
    items = map(skeleton, data["tuple"])
    return _named_tuple(data["name"], data["fields"])(items) if "name" in data else tuple(items)


def _named_tuple(name: str, fields: list[str]) -> type:
    """`collections.namedtuple` would evaluate the names as Python."""
    members = {field: property(itemgetter(k)) for k, field in enumerate(fields)}
    return type(name, (_Named,), {**members, "_fields": tuple(fields)})


class _Named(tuple):
    _fields: tuple[str, ...]

    @classmethod
    def _make(cls, items: Any) -> "_Named":
        return cls(items)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))
