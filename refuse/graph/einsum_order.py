"""The order in which an einsum multiplies its operands, which `np.einsum_path` finds."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from refuse import sizes as sz
from refuse.errors import ArgumentError

T = TypeVar("T")

Label = str | int  # a letter, or a number for an axis that has none
Sizes = dict[Label, int]  # of one operand

Path = list[tuple[int, ...]]
"""Each step takes the operands at some positions, and puts their product at the end."""

MOST_SEARCHED = 5  # operands, of which every order is tried unless the user says otherwise


def choose_path(operands: Sequence[Sizes], result: set[Label], optimize: Any) -> Path:
    """If large and small sizes want different orders, comparing their work makes a guard."""
    large, small = (_search(operands, result, optimize, size) for size in (sz.estimate, sz.least))
    if small != large and _work(small, operands, result) < _work(large, operands, result):
        return small
    return large


def taken(waiting: list[T], step: Sequence[int]) -> list[T]:
    return [waiting.pop(position) for position in sorted(step, reverse=True)]


def _search(
    operands: Sequence[Sizes], result: set[Label], optimize: Any, number: Callable[[int], int]
) -> Path:
    labels = list(dict.fromkeys(label for sizes in operands for label in sizes))
    arguments: list[Any] = []
    for sizes in operands:
        hollow = np.empty([number(n) for n in sizes.values()], dtype=[])  # takes no memory
        arguments += [hollow, [labels.index(label) for label in sizes]]
    arguments.append([k for k, label in enumerate(labels) if label in result])
    unlimited = ("optimal" if len(operands) <= MOST_SEARCHED else "greedy", sys.maxsize)
    try:
        return np.einsum_path(*arguments, optimize=optimize or unlimited)[0][1:]
    except (LookupError, RuntimeError):
        message = f"optimize={optimize!r} is no path for an einsum of {len(operands)} operands"
        hint = "pass True, 'greedy', 'optimal', or a path from np.einsum_path"
        raise ArgumentError(message, hint=hint) from None


def _work(path: Path, operands: Sequence[Sizes], result: set[Label]) -> int:
    """Its multiply-adds."""
    waiting, total = list(operands), 0
    for step in path:
        sizes = {label: n for each in taken(waiting, step) for label, n in each.items()}
        total += math.prod(sizes.values())
        wanted = result.union(*waiting)
        waiting.append({label: n for label, n in sizes.items() if label in wanted})
    return total
