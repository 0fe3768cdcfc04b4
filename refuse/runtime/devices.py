"""Devices, by name."""

import re

from refuse import driver
from refuse.errors import ArgumentError
from refuse.kernel import Emitter

_BUILT_IN = re.compile(r"cpu|sim|cuda(:\d+)?")
OUTSIDE: dict[str, Emitter] = {}  # the emitters that users have registered


def is_built_in(device: str) -> bool:
    return bool(_BUILT_IN.fullmatch(device))


def check_name(device: object) -> None:
    if device is not None and not (is_built_in(str(device)) or str(device) in OUTSIDE):
        names = ", ".join(f'"{name}"' for name in ("cuda", "cuda:N", "cpu", "sim", *OUTSIDE))
        raise ArgumentError(f"unknown device {device!r}", hint=f"choose one of {names}")


def gpu_of(device: str) -> driver.Device | None:
    return driver.device(int(device[5:])) if device.startswith("cuda:") else None
