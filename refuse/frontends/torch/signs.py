"""Keeping the signs of -0.0 and -NaN, which comparing and printing lose.

PyTorch merges ops whose arguments are equal and of one type. FX writes a graph out as text, and
equal regions are found by theirs.
"""

import math
from typing import Any

from torch import fx


class _Negative(float):
    def __repr__(self) -> str:
        return f"-{abs(self)}"


_NEGATIVE_ZERO, _NEGATIVE_NAN = _Negative(-0.0), _Negative(-math.nan)


def signed(value: Any) -> Any:
    """The value, with one object for each kind of NaN, so that a key that holds it is found."""
    if not isinstance(value, float):
        return value
    is_negative = math.copysign(1, value) < 0
    if math.isnan(value):
        return _NEGATIVE_NAN if is_negative else math.nan
    return _NEGATIVE_ZERO if is_negative and value == 0 else value


def keep_signs(graph: fx.Graph) -> None:
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), signed)
