"""The arguments of a function, as a command line spells them."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from refuse.dtypes import SHORT_NAMES, is_float
from refuse.errors import ArgumentError, RefuseError
from refuse.runtime.arrays.spec import Spec
from refuse.sizes.dims import Dim

_DTYPES = {name: dtype for dtype, short in SHORT_NAMES.items() for name in (short, dtype.name)}
_ARRAY = re.compile(r"(\w+)\[([\w*,\s]*)\](?::\[([-\w*,\s]*)\])?")
_DIM = re.compile(r"([^\W\d]\w*)=(?:(\d+):)?(\d+)(?::(\d+))?")


def parse(texts: Sequence[str], dims: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The positional arguments and the keywords."""
    known = {dim.name: dim for dim in map(_dim, dims)}
    pairs = [_argument(text, known) for text in texts]
    args = [value for name, value in pairs if not name]
    return args, {name: value for name, value in pairs if name}


def _dim(text: str) -> Dim:
    if not (match := _DIM.fullmatch(text)):
        message = f"--dim takes NAME=MAX, NAME=MIN:MAX or NAME=MIN:MAX:MULTIPLE, not {text!r}"
        raise ArgumentError(message, hint="as in rows=4096")
    name, low, high, step = match.groups()
    return Dim(name, min=int(low or 1), max=int(high), multiple_of=int(step or 1))


def _argument(text: str, dims: Mapping[str, Dim]) -> tuple[str, Any]:
    """Its keyword, if it has one, and its value."""
    name, value = text.split("=", 1) if re.match(r"\w+=", text) else ("", text)
    array = _ARRAY.fullmatch(value)
    try:
        if not array:
            return name, ast.literal_eval(value)
        dtype = _DTYPES[array[1]]
        shape, strides = (_numbers(x or "", dims) for x in array.group(2, 3))
        return name, Spec(shape, dtype, strides or None)
    except RefuseError:
        raise
    except (KeyError, SyntaxError, TypeError, ValueError):
        message = f"{value!r} is neither an array nor a Python literal"
        hint = f"write 'f16[4096,1024]', with one of {', '.join(SHORT_NAMES.values())}"
        raise ArgumentError(message, hint=hint) from None


def _numbers(text: str, dims: Mapping[str, Dim]) -> list[Any]:
    def factor(word: str) -> Any:
        if word.isidentifier() and word not in dims:
            raise ArgumentError(f"the size {word} has no range", hint=f"add --dim {word}=MAX")
        return dims.get(word) or int(word)

    items = text.strip().removesuffix(",").split(",") if text.strip() else []
    return [math.prod(factor(word.strip()) for word in item.split("*")) for item in items]


def choice(text: str) -> tuple[str, Any]:
    topic, equals, value = text.partition("=")
    if not equals:
        raise ArgumentError(f"--force takes TOPIC=VALUE, not {text!r}", hint="as in lanes=2")
    spelled = {"yes": True, "no": False, "True": True, "False": False}
    return topic, int(value) if value.isdecimal() else spelled.get(value, value)


def made_up(value: Any, most: int) -> Any:
    """For a Spec, an array of random numbers: floats in [0, 1), and integers that are 0 or 1."""
    if not isinstance(value, Spec):
        return value
    reaches = [step * max(n - 1, 0) for n, step in zip(value.shape, value.strides, strict=True)]
    count = 1 + sum(map(abs, reaches))
    if max(count, np.prod(value.shape, dtype=float)) > most:
        raise ArgumentError(
            f"{list(value.shape)} spans more than the {most:,} elements that can be profiled there",
            hint="use smaller shapes",
        )
    numbers = np.random.default_rng(0).random(min(count, 2**20), np.float32)
    numbers = numbers if is_float(value.dtype) else numbers.round()
    flat = np.resize(numbers.astype(value.dtype), count)
    start = -sum(reach for reach in reaches if reach < 0)
    return as_strided(flat[start:], value.shape, [n * flat.itemsize for n in value.strides])
