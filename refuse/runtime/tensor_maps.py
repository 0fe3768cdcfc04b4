"""Describing an array to TMA, in the 128 bytes that a launch passes."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from refuse import driver
from refuse.driver import Items
from refuse.kernel.tensor import TensorMap

_Map, _MapRoom = ctypes.c_char * 128, ctypes.c_char * 192  # the bindings' is not aligned to 64 B


def encoded(view: TensorMap, address: int) -> Any:
    size = view.buffer.dtype.itemsize
    kind = "TFLOAT32" if view.tf32 else f"UINT{8 * size}"
    start = address + view.offset * size
    return _tensor_map(start, kind, size, view.sizes, view.strides, view.box)


@lru_cache(4096)
def _tensor_map(
    address: int, type_name: str, itemsize: int, sizes: Items, strides: Items, box: Items
) -> Any:
    """It has the 128-byte swizzle."""
    cu = driver.api()
    kind, *options = _map_options(cu, type_name, box)
    room = _MapRoom()
    result = _Map.from_buffer(room, -ctypes.addressof(room) % 64)
    longs = ctypes.c_uint64 * len(sizes)
    steps = longs(*[n * itemsize for n in strides[1:]])
    if status := _encoder(cu)(result, kind, len(sizes), address, longs(*sizes), steps, *options):
        raise driver.failure("cuTensorMapEncodeTiled", cu.CUresult(status))
    return result


@lru_cache(256)
def _map_options(cu: Any, kind: str, box: Items) -> tuple[Any, ...]:
    words = ctypes.c_uint32 * len(box)
    return (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        words(*box),
        words(*(1 for _ in box)),
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@lru_cache(1)
def _encoder(cu: Any) -> Callable[..., int]:
    pointer, number = ctypes.c_void_p, ctypes.c_int
    types = pointer, number, number, *[pointer] * 5, *[number] * 4
    return driver.procedure(b"cuTensorMapEncodeTiled", 12000, *types)
