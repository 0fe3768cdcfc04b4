"""A case is a NumPy function with the shapes of its inputs: one row of a benchmark's table."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

import refuse

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Operand:
    """A random input: normal times `scale`, or uniform if it lies `between` two values."""

    shape: tuple[int, ...]
    dtype: str
    scale: float = 1.0
    between: tuple[float, float] | None = None
    strides: tuple[int, ...] | None = None  # in elements; C order if None

    @property
    def stored(self) -> int:
        """How many elements lie in memory."""
        if self.strides is None:
            return math.prod(self.shape)
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return self.stored * np.dtype(self.dtype).itemsize

    def spec(self) -> refuse.Spec:
        return refuse.Spec(self.shape, self.dtype, self.strides)

    def numpy(self, rng: np.random.Generator) -> NDArray[Any]:
        if self.between is None:
            values = rng.normal(0, self.scale, self.stored)
        else:
            values = rng.uniform(*self.between, self.stored)
        if "float" not in self.dtype:
            values = np.floor(values)
        flat = values.astype(self.dtype)
        if self.strides is None:
            return flat.reshape(self.shape)
        byte_strides = [step * flat.itemsize for step in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, strides=byte_strides)

    def tensor(self, device: str) -> torch.Tensor:
        import torch

        values = torch.empty(self.stored, device=device)
        if self.between is None:
            values.normal_(0, self.scale)
        else:
            values.uniform_(*self.between)
        if "float" not in self.dtype:
            assert self.between is not None
            values.floor_().clamp_(max=self.between[1] - 1)  # float32 may round up to the limit
        flat = values.to(getattr(torch, self.dtype))
        if self.strides is None:
            return flat.view(self.shape)
        return flat.as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Jumps:
    """A result that jumps with rounding: a `share` of its elements may be off by up to `step`."""

    share: float
    step: float

    def excuse(self, misses: Any, size: int) -> bool:
        """Whether a result of `size` elements passes, given how far off the wrong ones are."""
        return len(misses) <= math.ceil(self.share * size) and bool((misses <= self.step).all())


@dataclass(frozen=True)
class Case:
    """The peers run the function of the same name in `torch_forms` and `jax_forms`."""

    name: str
    function: Callable[..., Any]
    operands: tuple[Operand, ...]
    tf32: bool = False
    # Attention: it is checked a head at a time, and each row has a size of its own. It rounds its
    # weights to 16 bits, as well as its results. Any results after the first are gradients.
    has_heads: bool = False
    by_row: bool = False  # whether each row of a result has a size of its own, even without heads
    left_out: tuple[str, ...] = ()  # peers
    keep_bfloat16: bool = False  # the option of `refuse.jit`
    jumps: Jumps | None = None  # of the first result
    forms: str = "benchmarks"  # the package that holds `torch_forms` and `jax_forms`

    def specs(self) -> list[refuse.Spec]:
        return [operand.spec() for operand in self.operands]

    def arrays(self, seed: int = 0) -> list[NDArray[Any]]:
        rng = np.random.default_rng(seed)
        return [operand.numpy(rng) for operand in self.operands]

    def tensors(self, device: str) -> list[torch.Tensor]:
        return [operand.tensor(device) for operand in self.operands]
