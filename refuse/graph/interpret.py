"""Evaluates nodes one by one in NumPy, with no back end. Every node is rounded to its dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refuse import ir
from refuse.dtypes import F64, is_float, widened
from refuse.ir import Node
from refuse.ops import DISCONTINUOUS, compute, identity


def evaluate(roots: Sequence[Node], given: Mapping[Any, Any]) -> list[np.ndarray]:
    """The values of `roots`, from the `given` values of their inputs and scalars."""
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for node in ir.ancestors(roots):
            args = [values[operand] for operand in node.operands]
            value = given[node] if node in given else _compute(node, args)
            values[node] = np.asarray(value).astype(node.dtype, copy=False)
    return [values[root] for root in roots]


def _compute(node: Node, args: list[np.ndarray]) -> Any:
    match node:
        case ir.Constant():
            return np.array(node.value, node.dtype)
        case ir.Iota():
            return np.arange(node.length)
        case ir.Pointwise(op=op):
            wide = args if op in DISCONTINUOUS else [x.astype(widened(x.dtype)) for x in args]
            return compute(op, wide, node.dtype)
        case ir.Expand():
            return np.broadcast_to(args[0], node.shape)
        case ir.Reshape() | ir.Copy():
            return args[0].reshape(node.shape)
        case ir.Permute():
            return args[0].transpose(node.axes)
        case ir.Slice():
            axes = zip(node.starts, node.steps, node.shape, strict=True)
            return args[0][np.ix_(*(start + step * np.arange(n) for start, step, n in axes))]
        case ir.Pad():
            result = np.full(node.shape, args[1])
            inside = zip(node.before, node.source.shape, strict=True)
            result[tuple(slice(start, start + n) for start, n in inside)] = args[0]
            return result
        case ir.Concat():
            return np.concatenate(args, node.axis)
        case ir.Gather():
            return args[0][tuple(args[1:])]
        case ir.Scatter():
            return _scatter(node.op, args[0], *(_in_runs(*args[1:]) if node.runs else args[1:]))
        case ir.Reduce():
            return _reduce(node, _exact(args[0]))
        case ir.Scan():
            return getattr(np, node.op).accumulate(_exact(args[0]), node.axis)
    assert isinstance(node, ir.Matmul), node
    return _exact(args[0]) @ _exact(args[1])


def _in_runs(positions: np.ndarray, updates: np.ndarray, runs: np.ndarray) -> Sequence[Any]:
    if not runs.shape:
        return positions, updates
    lengths = runs.reshape(len(runs), -1)[:, 0]
    firsts = np.repeat(np.arange(len(runs)), lengths)
    later = np.arange(len(firsts)) - np.repeat(lengths.cumsum() - lengths, lengths)
    return positions[firsts], updates[firsts + later]


def _scatter(op: str, target: np.ndarray, positions: np.ndarray, updates: np.ndarray) -> Any:
    flat = _exact(target).flatten()
    if op == "assign":
        flat[positions.ravel()] = updates.ravel()
    else:
        getattr(np, op).at(flat, positions.ravel(), _exact(updates).ravel())
    return flat.reshape(target.shape)


def _exact(terms: np.ndarray) -> np.ndarray:
    """NumPy adds some axes one term at a time, which loses too much in anything but float64."""
    return terms.astype(F64) if is_float(terms.dtype) else terms


def _reduce(node: ir.Reduce, source: np.ndarray) -> Any:
    if node.op in ir.ARG_REDUCTIONS:
        last = np.moveaxis(source, node.axes, range(-len(node.axes), 0))
        return getattr(np, node.op)(last.reshape(node.size, node.length), 1).reshape(node.shape)
    ufunc, initial = getattr(np, node.op), identity(node.op, source.dtype)
    return ufunc.reduce(source, node.axes, source.dtype, keepdims=True, initial=initial)
