"""The ops that are rewritten as simpler ones before the graph is split into forward and backward.

An op is listed only if all that it becomes is translated. One that would become a scatter, a
convolution or random numbers is better left whole, to PyTorch's own kernel.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from refuse.frontends.torch import pooling
from refuse.frontends.torch.nodes import aten, typical
from refuse.frontends.torch.scalars import unless_overflowing

BY_PYTORCH = """
    native_layer_norm native_layer_norm_backward native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _weight_norm_interface
    native_batch_norm native_batch_norm_backward batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
    _batch_norm_with_update _batch_norm_with_update_functional
    cudnn_batch_norm cudnn_batch_norm_backward

    _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data _safe_softmax logsumexp
    nll_loss_forward nll_loss2d_forward mse_loss mse_loss_backward huber_loss huber_loss_backward
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits

    gelu_backward silu_backward sigmoid_backward tanh_backward threshold threshold_backward
    elu elu_backward celu leaky_relu leaky_relu_backward softplus softplus_backward
    hardtanh hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    mish_backward glu glu_backward log_sigmoid_forward log_sigmoid_backward
    _prelu_kernel _prelu_kernel_backward logit logit_backward native_dropout_backward

    addcmul addcdiv lerp sgn frac nan_to_num xlogy isneginf isposinf deg2rad rad2deg
    std std_mean linalg_vector_norm norm dist renorm nansum aminmax count_nonzero dot mv addmv
    new_zeros new_ones new_full eye slice_backward select_backward pixel_shuffle pixel_unshuffle
"""

# These return their result, and then its statistics.
NORMS = """
    native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
    _batch_norm_with_update _batch_norm_with_update_functional
"""

# What optimizers use. Each is the op of the same name, on every tensor of a list.
FOREACH = """
    add sub mul div neg abs sqrt rsqrt reciprocal sign pow lerp addcmul addcdiv
    maximum minimum clamp_min clamp_max copy zero norm max
"""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([getattr(aten, name) for name in BY_PYTORCH.split()])
    # The min-cut partitioner recomputes across `alias` and `permute`, and not across these two.
    table |= get_decompositions([aten.detach, aten.transpose.int])
    table[aten.native_group_norm.default] = _group_norm
    for name in NORMS.split():
        for op in table.keys() & _overloads(name):
            table[op] = partial(_normalize, table[op])
    weight_norm = aten._weight_norm_interface.default
    table[weight_norm] = partial(_weight_norm, table[weight_norm])
    for op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        table[op] = partial(_nll_loss, table[op])
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    table[aten.nll_loss2d_backward.default] = _nll_loss_backward
    table |= dict.fromkeys(_overloads("linspace"), _spaced)
    table |= dict.fromkeys(_overloads("logspace"), _logspace)
    table[aten.new_empty.default] = _new_empty
    table[aten.new_empty_strided.default] = _new_empty_strided
    table[aten.convolution.default] = _convolution
    table[aten.convolution_backward.default] = _convolution_backward
    table = {op: unless_overflowing(op, decompose) for op, decompose in table.items()}
    for name in FOREACH.split():
        table |= dict.fromkeys(_overloads(f"_foreach_{name}"), partial(_for_each, name))
    return table | pooling.decompositions()


def _overloads(name: str) -> list[Any]:
    packet = getattr(aten, name)
    return [getattr(packet, each) for each in packet.overloads() if not each.endswith("out")]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normalize(decompose: Callable[..., Any], x: Tensor, *args: Any, **options: Any) -> Any:
    """Beside float32 parameters, a 16-bit input has float32 statistics, as in eager mode."""
    if not any(isinstance(arg, Tensor) and arg.itemsize > x.itemsize for arg in args):
        return decompose(x, *args, **options)
    y, *statistics = decompose(_widened(x), *args, **options)
    return y.to(x.dtype), *statistics


def _weight_norm(decompose: Callable[..., Any], v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """The norms of 16-bit weights are float32, as in eager mode."""
    weight, norms = decompose(_widened(v), _widened(g), dim)
    return weight.to(v.dtype), norms


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """One kernel's work. On the CPU, PyTorch's own form first stores a scale for each channel."""
    y = _widened(x).reshape(batch, groups, channels // groups, pixels)
    variance, mean = torch.var_mean(y, (2, 3), correction=0, keepdim=True)
    rstd = torch.rsqrt(variance + eps)
    y = ((y - mean) * rstd).reshape(x.shape)
    along = [channels] + [1] * (x.ndim - 2)
    y = y if weight is None else y * weight.reshape(along)
    y = y if bias is None else y + bias.reshape(along)
    return y.to(x.dtype), mean.view(batch, groups).to(x.dtype), rstd.view(batch, groups).to(x.dtype)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """On a GPU, PyTorch would add the bias in a kernel of its own."""
    if bias is None or not x.is_cuda:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *[1] * (x.ndim - 2))


def _convolution_backward(grad: Tensor, *args: Any) -> Any:
    *others, wanted = args
    if not (wanted[2] and grad.is_cuda):
        return NotImplemented
    of_input, of_weight, _ = aten.convolution_backward(grad, *others, [*wanted[:2], False])
    return of_input, of_weight, grad.sum([0, *range(2, grad.ndim)])


def _nll_loss(
    decompose: Callable[..., Any], x: Tensor, target: Tensor, weight: Tensor | None, *options: int
) -> tuple[Tensor, Tensor]:
    """Adds and counts in float32: float16 ends at 65,504, and bfloat16 miscounts from 257."""
    weight = None if weight is None else _widened(weight)
    loss, total_weight = decompose(_widened(x), target.long(), weight, *options)
    return loss.to(x.dtype), total_weight.to(x.dtype)


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """Compares each class with the target, where PyTorch would scatter into zeros."""
    axis = 1 if x.ndim > 1 else 0
    along = [-1] + [1] * (x.ndim - axis - 1)
    target, grad = target.long(), _widened(grad)
    if total_weight.dtype != grad.dtype:  # it was rounded
        total_weight = _total_weight(target, weight, ignore_index)
    target = target.unsqueeze(axis) if x.ndim > 1 else target
    grad = grad.unsqueeze(axis) if grad.ndim and x.ndim > 1 else grad
    if reduction == torch.nn._reduction.get_enum("mean"):
        grad = grad / total_weight
    grad = torch.where(target != ignore_index, -grad, 0)
    if weight is not None:
        grad = grad * weight.view(along)
    classes = torch.arange(x.shape[axis], device=x.device).view(along)
    return torch.where(classes == target, grad, 0).to(x.dtype)


def _total_weight(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counts = target != ignore_index
    if weight is None:
        return counts.sum().float()
    picked = _widened(weight).index_select(0, torch.where(counts, target, 0).flatten())
    return torch.where(counts.flatten(), picked, 0).sum()


def _new_empty(x: Tensor, size: Any, **options: Any) -> Tensor:
    """A circular pad starts so. Without `x` as an operand, it does not make us store that."""
    given = {name: value for name, value in options.items() if value is not None}
    return torch.empty(size, **{"dtype": x.dtype, "device": x.device, "layout": x.layout} | given)


def _new_empty_strided(x: Tensor, size: Any, strides: Any, **options: Any) -> Any:
    """The gradient of a write into a slice starts so. Zeros cost nothing, and end no region."""
    order = sorted(range(len(size)), key=lambda k: (-typical(strides[k]), typical(size[k]) == 1))
    steps = (math.prod(size[later] for later in order[k + 1 :]) for k in range(len(size)))
    pairs = zip(order, steps, strict=True)
    if not all(statically_known_true(strides[axis] == step) for axis, step in pairs):
        return NotImplemented
    zeros = x.new_zeros([size[axis] for axis in order], **options)
    return zeros.permute([order.index(axis) for axis in range(len(size))])


def _spaced(start: Any, end: Any, steps: int, base: float | None = None, **options: Any) -> Any:
    """Each half counts from its own end, in the precision that eager mode has on the device."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    device = torch.device(options.get("device") or "cpu")
    kinds = (torch.result_type(x, 0) if isinstance(x, Tensor) else type(x) for x in (start, end))
    is_complex = any(kind is complex or getattr(kind, "is_complex", False) for kind in kinds)
    is_real = dtype.is_floating_point or not (dtype.is_complex or dtype == torch.bool)
    # Truncated, a power would show the last bit of PyTorch's own `pow`.
    if is_complex or not is_real or (base is not None and not dtype.is_floating_point):
        return NotImplemented
    is_double = device.type == "cpu" and (base is not None or not dtype.is_floating_point)
    wide = torch.float64 if is_double or dtype == torch.float64 else torch.float32
    full = partial(torch.full, (), dtype=dtype, device=device)
    ends = (x.to(device, dtype) if isinstance(x, Tensor) else full(x) for x in (start, end))
    first, last = (x.to(wide) for x in ends)
    position, step = torch.arange(steps, device=device), (last - first) / max(steps - 1, 1)
    is_early = position < max(steps // 2, 1)
    distance = torch.where(is_early, position, position - (steps - 1))
    points = torch.where(is_early, first, last) + step * distance.to(wide)
    return (points if base is None else base**points).to(dtype)


def _logspace(start: Any, end: Any, steps: int, base: float = 10.0, **options: Any) -> Any:
    return _spaced(start, end, steps, base, **options)


def _for_each(name: str, *args: Any, **options: Any) -> Any:
    if name in ("addcmul", "addcdiv") and len(args) > 3 and isinstance(args[3], Tensor):
        return NotImplemented  # its factors come in one tensor on the host
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [_for_one(name, *row, **options) for row in zip(*columns, strict=True)]


def _for_one(name: str, *args: Any, **options: Any) -> Tensor:
    if name in ("addcmul", "addcdiv") and len(args) > 3:
        args, options = args[:3], {"value": args[3]}
    if name == "norm":
        return torch.linalg.vector_norm(*args[:2], dtype=args[2] if len(args) > 2 else None)
    if name == "zero":
        return torch.zeros_like(*args)
    name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)  # these take numbers
    return getattr(aten, name)(*args, **options)
