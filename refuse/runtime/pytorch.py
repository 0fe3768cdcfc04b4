"""PyTorch's tensors. We allocate with its allocator and launch on its current stream."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from refuse.dtypes import SHORT_NAMES, DType
from refuse.errors import DTypeError, OutOfMemoryError, UnsupportedError
from refuse.runtime.arrays import Allocate, Facts, Library, checked

TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in SHORT_NAMES}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


class PyTorch(Library):
    def __init__(self) -> None:
        # The public spelling builds a Stream object, which takes as long as a launch.
        self.stream = getattr(torch._C, "_cuda_getCurrentRawStream", self.stream)  # type: ignore[method-assign]

    def stream(self, ordinal: int) -> int:
        return torch.cuda.current_stream(ordinal).cuda_stream

    def glance(self, array: Any) -> tuple[Any, int]:
        try:
            return (
                array.shape,
                array.stride(),
                array.dtype,
                array.device,
                array.requires_grad,
            ), array.data_ptr()
        except RuntimeError as error:
            raise DTypeError(
                "this tensor has no strided memory", hint="convert it to a dense tensor"
            ) from error

    def facts(self, array: Any) -> Facts:
        if (
            array.device.type not in ("cpu", "cuda")
            or array.is_neg()
            or array.layout != torch.strided
        ):
            raise UnsupportedError(
                f"this tensor on {array.device} is not plain memory of a CPU or a CUDA GPU"
            )
        dtype = checked(FROM_TORCH.get(array.dtype, array.dtype))
        return Facts(tuple(array.shape), dtype, array.stride(), str(array.device))

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], device: str
    ) -> Allocate:
        where, theirs = (
            torch.device(device if device.startswith("cuda") else "cpu"),
            TO_TORCH[dtype],
        )
        empty = torch.empty_strided

        def allocate() -> tuple[Any, int]:
            try:
                tensor = empty(shape, strides, dtype=theirs, device=where)
            except torch.OutOfMemoryError as error:
                raise _OutOfMemory(
                    str(error), hint="free some tensors, or use smaller ones"
                ) from None
            return tensor, tensor.data_ptr()

        return allocate

    def from_numpy(self, array: Any) -> Any:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(TO_TORCH[array.dtype])

    def check(self, arrays: list[Any]) -> Callable[[], None] | None:
        return _refuse_gradients if any(tensor.requires_grad for tensor in arrays) else None

    def mutated(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)


class _OutOfMemory(OutOfMemoryError, torch.OutOfMemoryError):
    """Caught by code that expects either library's error."""


def _refuse_gradients() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "a tensor requires grad, and refuse.jit would lose its gradient",
            hint="call it under torch.no_grad(), or detach the tensor",
        )


LIBRARY = PyTorch()
