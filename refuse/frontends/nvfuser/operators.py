"""`fd.ops`: the table's ops, and those that are made of others."""

import functools
import math
from typing import Any

from refuse.errors import ArgumentError, DTypeError, UnsupportedError
from refuse.frontends.nvfuser.mistakes import entry_point
from refuse.frontends.nvfuser.program import Program, Scalar, Tensor, Vector
from refuse.frontends.nvfuser.promotion import DataType
from refuse.frontends.nvfuser.table import MISSING, TABLE


class _MissingOpError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers."""


class Operators:
    def __init__(self, program: Program) -> None:
        self._program = program

    def __getattr__(self, name: str) -> Any:
        if name in TABLE:
            return functools.partial(self._program.call, name)
        why = f"this front end has no {MISSING.get(name, 'such op')}"
        hint = "compute it in PyTorch, and pass the result as an input"
        raise _MissingOpError(f"fd.ops.{name} is not supported: {why}", hint=hint)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *TABLE]

    @entry_point
    def shape(self, arg: Tensor) -> Vector:
        if not isinstance(arg, Tensor):
            raise DTypeError(f"shape: arg must be a tensor, not {arg!r}")
        return arg.shape()

    tensor_sizes = shape

    @entry_point
    def at(self, arg: list[Scalar], index: int) -> Scalar:
        if not isinstance(arg, list | tuple):
            raise DTypeError(f"at: arg must be a vector, not {arg!r}")
        return Vector(arg).at(index)

    @entry_point
    def batch_norm(
        self,
        arg: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: Any,
        eps: Any,
        training: bool,
        channels_last: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the mean and the inverse deviation. Training updates the running inputs."""
        sizes = self.shape(arg)
        for each in (weight, bias, running_mean, running_var):
            if not isinstance(each, Tensor | None):
                raise DTypeError(f"batch_norm needs tensors or None after its input, not {each!r}")
        channel = arg.ndim - 1 if channels_last else 1
        others = [axis for axis in range(arg.ndim) if axis != channel]
        x = arg * 1  # 16-bit floats widen
        if training:
            variance, mean = self.var_mean(x, others, correction=0)
            count = self.cast(math.prod(sizes[axis] for axis in others), DataType.Double)
            unbiased = variance * (count / (count - 1))
            for running, new in ((running_mean, mean), (running_var, unbiased)):
                if running is not None:
                    moved = running * self.sub(1, momentum) + new * momentum
                    self._program.output(moved, alias_input=running)
        elif running_mean is None or running_var is None:
            message = "batch_norm needs running_mean and running_var, unless it is training"
            raise ArgumentError(message)
        else:
            variance, mean = running_var, running_mean

        def spread(per_channel: Tensor) -> Tensor:
            return self.broadcast_in_dim(per_channel, sizes, [channel])

        inverse_deviation = self.rsqrt(self.add(variance, eps))
        y = (x - spread(mean)) * spread(inverse_deviation)
        y = y if weight is None else y * spread(weight)
        return (y if bias is None else y + spread(bias)), mean, inverse_deviation
