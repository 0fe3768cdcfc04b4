"""What the `mode` and the `options` of `torch.compile` ask for."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from refuse.errors import ArgumentError
from refuse.frontends.torch import nodes

OPTIONS = {"products": ("auto", "all", "none"), "device": (None, "sim")}
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"replayed": True},
    "max-autotune": {"replayed": True, "tuned": True},
    "max-autotune-no-cudagraphs": {"tuned": True},
}


class Settings(NamedTuple):
    products: str = "auto"
    device: str | None = None  # that runs the kernels for CPU tensors
    replayed: bool = False
    tuned: bool = False

    @classmethod
    def of(cls, mode: str, options: dict[str, Any]) -> "Settings":
        if mode not in MODES:
            raise ArgumentError(f"refuse has no mode {mode!r}", hint=f"choose from {[*MODES]}")
        for name, value in options.items():
            if value not in OPTIONS.get(name, ()):
                message = f"unknown option {name}={value!r}"
                raise ArgumentError(message, hint=f"choose from {OPTIONS}")
        return cls(**options, **MODES[mode])

    @property
    def tf32(self) -> bool:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    def is_on_gpu(self, node: Node) -> bool:
        """A real or a simulated one."""
        return self.device == "sim" or any(x.is_cuda for x in nodes.tensors(node))

    def multiplies_halves(self, x: torch.Tensor) -> bool:
        """Whether we may take products of such tensors, on tensor cores."""
        is_on_gpu = x.is_cuda or self.device == "sim"
        return x.dtype in nodes.HALVES and is_on_gpu and self.products != "none"
