"""The programs as a PyTorch user would write them, in a module for each field."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchmarks.everyday import FIELDS


def __getattr__(name: str) -> Callable[..., Any]:
    for field in FIELDS:
        if callable(getattr(field, name, None)):
            module = import_module(f"{__name__}.{field.__name__.rpartition('.')[2]}")
            return getattr(module, name)
    raise AttributeError(name)
