"""Norms, activations and losses, with PyTorch's argument order and defaults.

Inside `jit` they fuse with what is around them. Outside, they run in NumPy on NumPy arrays, and
as jitted functions of their own on other arrays. Each works in f32 on 16-bit floats, and returns
the dtype of its input.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from refuse import errors, sizes as sz
from refuse.api import jit
from refuse.dtypes import F64, DType, is_float, widened
from refuse.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from refuse.frontends.numpy import Tracer, is_traced
from refuse.frontends.numpy.operands import as_tracer, is_foreign
from refuse.frontends.numpy.tracer import fresh
from refuse.graph import build, formulas
from refuse.graph.build import Axes

__all__ = ["erf", "gelu", "log_softmax", "relu", "rsqrt", "sigmoid", "silu", "softmax"]
__all__ += ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]
__all__ += ["addmm", "cross_entropy", "linear"]

Array = Any  # a tracer, or an array of any library
Function = TypeVar("Function", bound=Callable[..., Any])


def _on_any_array(function: Function) -> Function:
    """Lets a function that is written for NumPy take the arrays of other libraries."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        is_tracing = any(map(is_traced, values))
        if not is_tracing and any(map(is_foreign, values)):
            return jitted(*args, **kwargs)
        if is_tracing:
            with errors.located(errors.ORIGIN.get() or errors.user_line(function.__name__)):
                keywords = {name: _captured(value) for name, value in kwargs.items()}
                return function(*map(_captured, args), **keywords)
        try:
            with np.errstate(over="ignore"):  # exp overflows on purpose in the tails
                return function(*args, **kwargs)
        except errors.RefuseError as error:
            error.locate(error.where or errors.user_line())
            raise

    jitted = jit(wrapper)
    return cast(Function, wrapper)


def _captured(value: Any) -> Any:
    return as_tracer(value) if isinstance(value, np.ndarray) or is_foreign(value) else value


# Dtypes and formulas


def _array(x: Any) -> Array:
    return x if isinstance(x, Tracer) else np.asarray(x)


def _wide(x: Any) -> tuple[Array, DType]:
    """`x` in the dtype to work in, and the dtype of the result. Integers give float64."""
    x = _array(x)
    if x.dtype.kind not in "biu" and not is_float(x.dtype):
        raise DTypeError(f"expected real numbers, not {x.dtype}")
    dtype = x.dtype if is_float(x.dtype) else F64
    return x.astype(widened(dtype), copy=False), dtype


def _narrow(x: Array, dtype: DType) -> Array:
    if isinstance(x, Tracer):
        return fresh(build.narrow(x.node, dtype), [x], x.is_scalar)
    return x.astype(dtype, copy=False)


def _apply(formula: Callable[..., Any], x: Array, *args: Any) -> Any:
    """A formula of the graph library on an array or a tracer. It may have several results."""
    if not isinstance(x, Tracer):
        return formula(x, *args)
    result = formula(x.node, *(arg.node if isinstance(arg, Tracer) else arg for arg in args))
    if isinstance(result, tuple):
        return [fresh(node, [x]) for node in result]
    return fresh(result, [x], is_scalar=not result.shape)


def _integer(value: Any, what: str, hint: str = "") -> int:
    try:
        return sz.integer(value)
    except TypeError:
        found = "an array" if isinstance(value, Tracer | np.ndarray) else repr(value)
        raise DTypeError(f"{what} must be an integer, not {found}", hint=hint) from None


# Activations


@_on_any_array
def erf(x: Array) -> Array:
    """The error function."""
    x, dtype = _wide(x)
    return _narrow(_apply(formulas.erf, x), dtype)


@_on_any_array
def rsqrt(x: Array) -> Array:
    """1 / sqrt(x)."""
    x, dtype = _wide(x)
    return _narrow(_apply(formulas.rsqrt, x), dtype)


@_on_any_array
def relu(x: Array) -> Array:
    """max(x, 0)."""
    x = _array(x)
    return np.maximum(x, x.dtype.type(0))


@_on_any_array
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x))."""
    x, dtype = _wide(x)
    return _narrow(_apply(formulas.sigmoid, x), dtype)


@_on_any_array
def silu(x: Array) -> Array:
    """x * sigmoid(x)."""
    x, dtype = _wide(x)
    return _narrow(_apply(formulas.silu, x, _above_minus_infinity(x)), dtype)


@_on_any_array
def gelu(x: Array, approximate: str = "none") -> Array:
    """x times the normal distribution function of x, or its approximation by "tanh"."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    x, dtype = _wide(x)
    return _narrow(_apply(formulas.gelu, x, approximate, _above_minus_infinity(x)), dtype)


def _above_minus_infinity(x: Array) -> Array:
    """A gated value tends to 0 at -inf, where the plain product would be NaN."""
    return np.maximum(x, np.finfo(x.dtype).min)


def _shifted(x: Array, axis: int) -> Array:
    """`x` less its maximum, so that exp cannot overflow."""
    build.checked_axis(axis, max(x.ndim, 1))
    return x - x.max(axis, keepdims=True) if x.size else x


@_on_any_array
def softmax(x: Array, dim: int = -1, *, axis: int | None = None) -> Array:
    """exp(x) / sum(exp(x)) along `dim`, for which `axis` is another name."""
    dim = _integer(dim if axis is None else axis, "softmax: dim")
    x, dtype = _wide(x)
    powers = np.exp(_shifted(x, dim))
    return _narrow(powers / powers.sum(dim, keepdims=True), dtype)


@_on_any_array
def log_softmax(x: Array, dim: int = -1, *, axis: int | None = None) -> Array:
    """log(softmax(x, dim)), without underflow."""
    dim = _integer(dim if axis is None else axis, "log_softmax: dim")
    x, dtype = _wide(x)
    shifted = _shifted(x, dim)
    return _narrow(shifted - np.log(np.exp(shifted).sum(dim, keepdims=True)), dtype)


# Norms


def _check_rank(name: str, x: Array, least: int, layout: str) -> None:
    if x.ndim < least:
        raise ShapeError(f"{name} needs at least {least} axes, {layout}, and got shape {x.shape}")


def _check_shapes(name: str, shape: tuple[int, ...], meaning: str, **parameters: Array) -> None:
    for parameter, value in parameters.items():
        if value is not None and np.shape(value) != shape:
            message = f"{name}: {parameter} has shape {np.shape(value)}, and must have {shape}"
            raise ShapeError(f"{message}, {meaning}")


def _trailing_axes(name: str, x: Array, normalized_shape: Any, **parameters: Array) -> Axes:
    sizes = normalized_shape if np.iterable(normalized_shape) else [normalized_shape]
    hint = f"the weight comes third, as in {name}(x, x.shape[-1:], weight)"
    shape = tuple(_integer(n, f"{name}: each size in normalized_shape", hint) for n in sizes)
    if not shape or x.shape[-len(shape) :] != shape:
        message = f"{name}: normalized_shape {shape} is not the last axes of shape {x.shape}"
        raise ShapeError(message)
    _check_shapes(name, shape, "the normalized_shape", **parameters)
    return tuple(range(x.ndim - len(shape), x.ndim))


def _check_channels(name: str, x: Array, **parameters: Array) -> None:
    _check_shapes(name, x.shape[1:2], f"one value per channel of {x.shape}", **parameters)


def _like(x: Array, parameter: Array, per_channel: bool = False) -> Array:
    """A parameter in the dtype of `x`, and if `per_channel` along its axis 1."""
    parameter = _array(parameter).astype(x.dtype, copy=False)
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 2)) if per_channel else parameter


def _affine(x: Array, weight: Array, bias: Array, per_channel: bool = False) -> Array:
    if weight is not None:
        x = x * _like(x, weight, per_channel)
    return x if bias is None else x + _like(x, bias, per_channel)


def _inverse_deviation(variance: Array, eps: float) -> Array:
    return _apply(formulas.rsqrt, np.add(variance, eps, dtype=variance.dtype))


@_on_any_array
def layer_norm(
    x: Array,
    normalized_shape: int | Sequence[int],
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
) -> Array:
    """Brings the last axes to mean 0 and variance 1, then scales and shifts them."""
    x, dtype = _wide(x)
    axes = _trailing_axes("layer_norm", x, normalized_shape, weight=weight, bias=bias)
    centred, _, variance = _apply(formulas.moments, x, axes)
    return _narrow(_affine(centred * _inverse_deviation(variance, eps), weight, bias), dtype)


@_on_any_array
def rms_norm(
    x: Array, normalized_shape: int | Sequence[int], weight: Array = None, eps: float | None = None
) -> Array:
    """Divides the last axes by their root mean square. `eps` defaults to the working precision."""
    x, dtype = _wide(x)
    axes = _trailing_axes("rms_norm", x, normalized_shape, weight=weight)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    scale = _inverse_deviation((x * x).mean(axes, keepdims=True), eps)
    return _narrow(_affine(x * scale, weight, None), dtype)


@_on_any_array
def group_norm(
    x: Array,
    groups: int,
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """Normalises each sample of (N, C, ...) over each group of channels.

    With `return_stats` it gives (y, mean, rstd), the last two of shape (N, groups).
    """
    x, dtype = _wide(x)
    _check_rank("group_norm", x, 2, "(N, C, ...)")
    samples, channels = x.shape[:2]
    groups = _integer(groups, "group_norm: groups")
    if groups < 1 or channels % groups:
        message = f"group_norm: {channels} channels are not divisible into {groups} groups"
        raise ShapeError(message, hint=f"the channels are axis 1 of {x.shape}")
    _check_channels("group_norm", x, weight=weight, bias=bias)

    grouped = x.reshape(samples, groups, math.prod(x.shape[1:]) // groups)
    centred, mean, variance = _apply(formulas.moments, grouped, (2,))
    rstd = _inverse_deviation(variance, eps)
    y = _narrow(_affine((centred * rstd).reshape(x.shape), weight, bias, per_channel=True), dtype)
    if not return_stats:
        return y
    return y, _narrow(mean, dtype).squeeze(2), _narrow(rstd, dtype).squeeze(2)


@_on_any_array
def instance_norm(
    x: Array,
    running_mean: Array = None,
    running_var: Array = None,
    weight: Array = None,
    bias: Array = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises each channel of each sample of (N, C, L, ...). Running statistics are updated."""
    x, dtype = _wide(x)
    _check_rank("instance_norm", x, 3, "(N, C, L, ...)")
    _check_channels("instance_norm", x, weight=weight, bias=bias)
    axes = tuple(range(2, x.ndim)) if use_input_stats else None
    y = _by_channel("instance_norm", x, axes, (running_mean, running_var), momentum, eps)
    return _narrow(_affine(y, weight, bias, per_channel=True), dtype)


@_on_any_array
def batch_norm(
    x: Array,
    running_mean: Array = None,
    running_var: Array = None,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises each channel of (N, C, ...) by the running statistics.

    In `training` it uses the batch's own statistics, and updates the running ones in place.
    """
    x, dtype = _wide(x)
    _check_rank("batch_norm", x, 2, "(N, C, ...)")
    _check_channels("batch_norm", x, weight=weight, bias=bias)
    axes = (0, *range(2, x.ndim)) if training else None
    y = _by_channel("batch_norm", x, axes, (running_mean, running_var), momentum, eps)
    return _narrow(_affine(y, weight, bias, per_channel=True), dtype)


def _by_channel(
    name: str, x: Array, axes: Axes | None, running: Sequence[Array], momentum: float, eps: float
) -> Array:
    """Normalises over `axes`, or by the running statistics if there are none."""
    running_mean, running_var = running
    _check_channels(name, x, running_mean=running_mean, running_var=running_var)
    if axes is None:
        if running_mean is None or running_var is None:
            raise ArgumentError(
                f"{name} needs running_mean and running_var, unless it uses the input's statistics",
                hint="pass both, or training=True (use_input_stats=True for instance_norm)",
            )
        centred = x - _like(x, running_mean, per_channel=True)
        return centred * _inverse_deviation(_like(x, running_var, per_channel=True), eps)

    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ShapeError(f"{name} needs more than 1 value per channel to normalise shape {x.shape}")
    centred, mean, variance = _apply(formulas.moments, x, axes)
    if running_mean is not None and x.size:
        _move_towards(f"{name}: running_mean", running_mean, mean, momentum)
    if running_var is not None and x.size:
        unbiased = variance * (count / (count - 1))
        _move_towards(f"{name}: running_var", running_var, unbiased, momentum)
    return centred * _inverse_deviation(variance, eps)


def _move_towards(what: str, running: Array, statistic: Array, momentum: float) -> None:
    if not isinstance(running, Tracer | np.ndarray) or not is_float(running.dtype):
        raise DTypeError(f"{what} is updated in place, so it must be an array of floats")
    per_sample = statistic.reshape(statistic.shape[:2])
    average = per_sample.mean(0) if sz.most(per_sample.shape[0]) > 1 else per_sample[0]
    old, dtype = _wide(running)
    running[...] = _narrow((1 - momentum) * old + momentum * average, dtype)


# Losses


@_on_any_array
def cross_entropy(
    x: Array,
    target: Array,
    weight: Array = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The loss of logits (N, C, ...) or (C,), against class indices or class probabilities."""
    x, dtype = _wide(x)
    target = _array(target)
    _check_rank("cross_entropy", x, 1, "(C,) or (N, C, ...)")
    if reduction not in ("none", "mean", "sum"):
        message = f"cross_entropy: reduction must be 'none', 'mean' or 'sum', not {reduction!r}"
        raise ArgumentError(message)
    if not 0 <= label_smoothing <= 1:
        message = f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}"
        raise ArgumentError(message)
    axis = 1 if x.ndim > 1 else 0
    classes = x.shape[axis]
    _check_shapes("cross_entropy", (classes,), "one value per class", weight=weight)

    weighted = _affine(-log_softmax(x, axis), weight, None, per_channel=True)
    if is_float(target.dtype):
        _check_shapes("cross_entropy", x.shape, "as it holds probabilities", target=target)
        loss = (weighted * _like(x, target)).sum(axis)
        kept, share = True, None
    else:
        kept = target != ignore_index
        labels = _labels(x, target, kept, axis)
        share = _array(kept).astype(x.dtype) if weight is None else _like(x, weight)[labels] * kept
        loss = np.where(kept, _negative_log_likelihood(x, labels, axis) * share, 0)
    if label_smoothing:
        uniform = np.where(kept, weighted.sum(axis), 0)
        loss = (1 - label_smoothing) * loss + label_smoothing / classes * uniform

    if reduction == "mean":
        loss = loss.mean() if share is None else loss.sum() / share.sum()
    return _narrow(loss.sum() if reduction == "sum" else loss, dtype)


def _labels(x: Array, target: Array, kept: Array, axis: int) -> Array:
    """Class indices, with 0 for those that are ignored."""
    if target.dtype.kind not in "iu":
        raise DTypeError(f"cross_entropy: target must hold integers or floats, not {target.dtype}")
    shape = build.replaced(x.shape, axis)
    _check_shapes("cross_entropy", shape, f"one class per sample of {x.shape}", target=target)
    classes = x.shape[axis]
    labels = np.where(kept, target, 0).astype(np.int64)
    if isinstance(labels, Tracer):
        # A negative label would count from the end. Past the end, it is reported when it is used.
        return np.where(labels < 0, classes, labels)
    wrong = labels[(labels < 0) | (labels >= classes)]
    if wrong.size:
        message = f"cross_entropy: target {wrong[0]} is out of bounds for {classes} classes"
        raise BoundsError(message)
    return labels


def _negative_log_likelihood(x: Array, labels: Array, axis: int) -> Array:
    """-log_softmax(x)[labels]. Gathering from `x` itself leaves nothing large to store."""
    peak = x.max(axis, keepdims=True)
    total = np.exp(x - peak).sum(axis, keepdims=True)
    chosen = np.take_along_axis(x, np.expand_dims(labels, axis), axis)
    return (np.log(total) - (chosen - peak)).squeeze(axis)


# Products. Widening their operands is free: the kernel still reads the narrow ones.


@_on_any_array
def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    """x @ weight.T + bias, for a weight of shape (out_features, in_features)."""
    x, dtype = _wide(x)
    weight = _like(x, weight)
    _check_rank("linear", x, 1, "(..., in_features)")
    if weight.ndim not in (1, 2) or weight.shape[-1] != x.shape[-1]:
        raise ShapeError(
            f"linear: weight has shape {weight.shape}, and the input has {x.shape[-1]} features",
            hint="the weight is (out_features, in_features)",
        )
    if np.ndim(bias) > 0:
        _check_shapes("linear", weight.shape[:-1], "one value per output feature", bias=bias)
    return _narrow(_affine(x @ weight.T, None, bias), dtype)


@_on_any_array
def addmm(x: Array, mat1: Array, mat2: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    """beta * x + alpha * (mat1 @ mat2). Where `beta` is 0, `x` is ignored, its NaNs included."""
    mat1, dtype = _wide(mat1)
    x, mat2 = _like(mat1, x), _like(mat1, mat2)
    if mat1.ndim != 2 or mat2.ndim != 2 or mat1.shape[1] != mat2.shape[0]:
        message = f"addmm needs matrices (M, K) and (K, N), and got {mat1.shape} and {mat2.shape}"
        raise ShapeError(message)
    shape = (mat1.shape[0], mat2.shape[1])
    if not build.can_expand(x.shape, shape):
        message = f"addmm: a bias of shape {x.shape} does not broadcast to the product's {shape}"
        raise ShapeError(message)

    y = _scaled(mat1 @ mat2, alpha)
    if is_traced(beta):  # decided in the kernel, so that a new beta needs no new trace
        y = y + np.where(np.not_equal(beta, 0), x * beta, 0)
    elif beta != 0:
        y = y + _scaled(x, beta)
    return _narrow(y, dtype)


def _scaled(x: Array, factor: float) -> Array:
    return x * factor if is_traced(factor) or factor != 1 else x
