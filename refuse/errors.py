"""The errors and warnings that users see, and the line of theirs that each names."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

import numpy as np

_PACKAGES = [os.path.dirname(file) + os.sep for file in (__file__, np.__file__)]
_LIBRARIES = (*_PACKAGES, contextlib.__file__, "<frozen ")


@dataclass(frozen=True, order=True)
class Origin:
    """A line of the user's program, and the function of `refuse.nn` that it calls, if any."""

    file: str
    line: int
    call: str = field(default="", compare=False)
    is_promoted: bool = field(default=False, compare=False)  # a product that bfloat16 made float32

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


ORIGIN: ContextVar[Origin | None] = ContextVar("origin", default=None)


@contextlib.contextmanager
def located(origin: Origin | None) -> Iterator[None]:
    """The nodes and errors that are made in this block come from `origin`."""
    token = ORIGIN.set(origin)
    try:
        yield
    finally:
        ORIGIN.reset(token)


def is_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file == "<string>":  # generated code, such as a dataclass's, or else `python -c`
        return frame.f_globals.get("__name__") != "__main__"
    return file.startswith(_LIBRARIES) and "PLAYS_A_USER" not in frame.f_globals


def is_of_a_client(frame: FrameType) -> bool:
    """Whether this is a library that calls NumPy on the user's behalf."""
    return str(frame.f_globals.get("__name__")).startswith(("einops.", "scipy."))


def user_line(call: str = "") -> Origin | None:
    """The innermost running line that is not ours or a library's. A front end asks once per op."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_ours(frame) or is_of_a_client(frame)):
        frame = frame.f_back
    return frame and Origin(frame.f_code.co_filename, frame.f_lineno, call)


class RefuseWarning(UserWarning):
    """A call goes on, although it may not give what NumPy would, or is needlessly slow."""


def warn(message: str, *, hint: str, where: Origin | None = None) -> None:
    """Warn at a line of the user's: left out, the one that is running."""
    text = f"{message}\n  hint: {hint}"
    if where:
        warnings.warn_explicit(text, RefuseWarning, where.file, where.line)
        return
    frame, level = sys._getframe(), 1
    while is_ours(frame) and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, RefuseWarning, stacklevel=level)


class RefuseError(Exception):
    """Base of every error that refuse raises: what went wrong, where, and a way out."""

    def __init__(self, message: str, *, hint: str = "", where: Origin | None = None) -> None:
        self.message, self.hint = message, hint
        self.locate(where or ORIGIN.get())

    def locate(self, where: Origin | None) -> None:
        self.where, place = where, f"\n  at {where}" if where else ""
        super().__init__(self.message + place + (f"\n  hint: {self.hint}" if self.hint else ""))


class ArgumentError(RefuseError, ValueError):
    """An argument has the right type and a value that cannot be used."""


class ShapeError(ArgumentError):
    """Shapes do not fit together."""


class DTypeError(RefuseError, TypeError):
    """An operation does not take this type or dtype."""


class BoundsError(RefuseError, IndexError):
    """An index lies outside its axis."""


class AxisError(RefuseError, np.exceptions.AxisError):
    """An array has no such axis."""


class RangeError(RefuseError, OverflowError):
    """A Python number does not fit in a dtype."""


class UnsupportedError(RefuseError, TypeError, NotImplementedError):
    """NumPy could do this, and refuse cannot."""


class FileError(RefuseError, OSError):
    """An exported file cannot be written or read, or is not one that this release knows."""


class DeviceError(RefuseError, RuntimeError):
    """There is no usable GPU, or its driver reported a failure."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The GPU has too little free memory."""


class SimulationError(RefuseError, RuntimeError):
    """The simulator caught a kernel doing what a GPU would not forgive."""
