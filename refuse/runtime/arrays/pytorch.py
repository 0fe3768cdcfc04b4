"""PyTorch's tensors. We allocate with its allocator and launch on its current stream."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from refuse import driver
from refuse.dtypes import SHORT_NAMES
from refuse.errors import DTypeError, OutOfMemoryError, UnsupportedError
from refuse.runtime.arrays.base import Allocate, ArrayInfo, Library, check_subclass, checked

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in SHORT_NAMES}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}

# What PyTorch's own generated code calls. The public spellings take as long as a launch.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", lambda: -1)
_empty_on_current_device = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
strided_view = torch._C._dynamo.guards._reinterpret_tensor  # its offset counts from the tensor's


class PyTorch(Library):
    def stream(self, ordinal: int) -> int:
        if _raw_stream:
            return _raw_stream(ordinal)
        return torch.cuda.current_stream(ordinal).cuda_stream

    def key_and_address(self, array: Any) -> tuple[Any, int]:
        try:
            strides, address, kind = array.stride(), array.data_ptr(), type(array)
            may_be_tracked = array.requires_grad or forward_ad._current_level >= 0
            is_tracked, is_neg = may_be_tracked and _is_tracked(array), array.is_neg()
            key = array.shape, strides, array.dtype, array.device, is_tracked, is_neg, kind
            return key, address
        except RuntimeError as error:
            raise _no_memory() from error

    def split_key(self, key: Any) -> tuple[Any, Any, Any]:
        return key[0], key[1], key[2:]

    def info(self, array: Any) -> ArrayInfo:
        if array.layout != torch.strided or array.is_nested:
            raise _no_memory()
        if array.device.type not in ("cpu", "cuda"):
            message = f"this tensor is on {array.device}, which is neither the CPU nor a CUDA GPU"
            raise UnsupportedError(message)
        if array.numel() and not self.key_and_address(array)[1]:
            raise _no_memory()
        if array.is_neg():
            raise UnsupportedError("this tensor is negated lazily", hint="call resolve_neg()")
        dtype = checked(FROM_TORCH.get(array.dtype, array.dtype))
        return ArrayInfo(tuple(array.shape), dtype, array.stride(), str(array.device))

    def allocator(self, info: ArrayInfo) -> Allocate:
        shape, strides, dtype = info.shape, info.strides, TO_TORCH[info.dtype]
        where, ordinal = _place(info.device)
        quick = None if ordinal is None else _empty_on_current_device

        def allocate() -> tuple[Any, int]:
            try:
                if quick and _current_device() == ordinal:
                    tensor = quick(shape, strides, dtype)
                else:
                    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=where)
            except torch.OutOfMemoryError as error:
                raise _OutOfMemory(str(error), hint=driver.USE_LESS) from None
            return tensor, tensor.data_ptr()

        return allocate

    def adopt(self, array: Any) -> Any:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(TO_TORCH[array.dtype])

    def check_argument(self, array: Any, name: str) -> None:
        if _is_tracked(array):
            message = f"{name} requires grad, and this call would lose its gradient"
            hint = "use torch.no_grad() or detach(): only refuse.jit has gradients, in reverse mode"
            raise UnsupportedError(message, hint=hint)
        check_subclass(type(array), (torch.Tensor, torch.nn.Parameter), name)

    def check_copy(self, array: Any) -> None:
        if array.requires_grad or _is_tracked(array):
            message = "a tensor requires grad, and a copy would miss its gradient and its updates"
            raise UnsupportedError(message, hint="pass it as an argument, or detach() it")

    def version(self, array: Any) -> Hashable | None:
        return None if array.is_inference() else (array._version, array.data_ptr())

    def mutated(self, array: Any) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


@cache
def _place(device: str) -> tuple[Any, int | None]:
    where = torch.device(device if device.startswith("cuda") else "cpu")
    return where, where.index


def is_recorded(array: Any) -> bool:
    """Whether autograd is now recording what is done with it, for a backward pass."""
    return isinstance(array, torch.Tensor) and array.requires_grad and torch.is_grad_enabled()


def _is_tracked(tensor: Any) -> bool:
    """In either direction."""
    if is_recorded(tensor):
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _no_memory() -> DTypeError:
    hint = "pass a dense tensor, outside torch.compile and torch.func"
    return DTypeError("this tensor has no strided memory of its own", hint=hint)


class _OutOfMemory(OutOfMemoryError, torch.OutOfMemoryError):
    """Caught by code that expects either library's error."""


LIBRARY = PyTorch()
