"""`grad`, `value_and_grad`, `vjp` and `stop_gradient`. Outside `jit`, each call is jitted."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refuse import ir
from refuse.api import jit
from refuse.autodiff import pull_back
from refuse.autodiff.tape import converted
from refuse.dtypes import F32, is_float
from refuse.errors import ORIGIN, ArgumentError, DTypeError, ShapeError, located, user_line
from refuse.frontends.numpy.calls import is_array_or_spec
from refuse.frontends.numpy.operands import as_node
from refuse.frontends.numpy.recording import ACTIVE
from refuse.frontends.numpy.tracer import Tracer, fresh
from refuse.graph import build
from refuse.ir import Node
from refuse.passes import markers
from refuse.runtime import arrays, trees

Function = Callable[..., Any]


def grad(fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `fn`, whose result must be a float scalar.

    It is taken with respect to the positional arguments at `argnums`, and nests as they do. With
    `has_aux`, `fn` returns a pair, whose second part comes back too: `(gradient, aux)`.
    """
    both = value_and_grad(fn, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return _traced(gradient, fn, "grad")


def value_and_grad(
    fn: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """As `grad`, giving `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`."""
    _check_callable(fn)
    numbers: list[Any] = list(argnums) if isinstance(argnums, tuple | list | range) else [argnums]
    if not all(type(k) is int for k in numbers):
        raise DTypeError(f"argnums must be an integer or a tuple of them, not {argnums!r}")

    def both(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= k < len(args) for k in numbers):
            message = f"argnums is {argnums}, and the call has {len(args)} positional arguments"
            raise ArgumentError(message, where=user_line())
        places = [k % len(args) for k in numbers]
        if len(set(places)) < len(places):
            raise ArgumentError(f"argnums names an argument twice: {argnums}", where=user_line())

        def of_chosen(*chosen: Any) -> Any:
            own = dict(zip(places, chosen, strict=True))
            return fn(*(own.get(k, x) for k, x in enumerate(args)), **kwargs)

        chosen = {f"argument {k}": args[k] for k in places}
        value, pull, aux = _vjp(of_chosen, chosen, has_aux)
        found = pull(_seed(value))
        return (value, aux) if has_aux else value, found[0] if type(argnums) is int else found

    return _traced(both, fn, "value_and_grad")


def vjp(fn: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from a cotangent of that to one for each of the primals.

    With `has_aux`, the second part of what `fn` returns comes third. Outside `jit`, each call of
    that function runs `fn` again, on copies of the primals.
    """
    _check_callable(fn)
    if ACTIVE.get():
        named = {f"argument {k}": x for k, x in enumerate(primals)}
        return _vjp(fn, named, has_aux)[: 2 + has_aux]

    def forward(*primals: Any) -> Any:
        kept = trees.map_leaves(lambda x, _: np.copy(x) if isinstance(x, Tracer) else x, primals)
        value, _, *aux = vjp(fn, *primals, has_aux=has_aux)
        return value, kept, aux

    def backward(primals: Any, cotangent: Any) -> Any:
        own = trees.map_leaves(lambda x, _: np.copy(x) if isinstance(x, Tracer) else x, primals)
        return vjp(fn, *own, has_aux=has_aux)[1](cotangent)

    value, kept, aux = jit(forward)(*primals)
    return value, functools.partial(jit(backward), kept), *aux


def stop_gradient(x: Any) -> Any:
    """The same values, as constants to any gradient. They may be nested."""

    def constant(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, Tracer):
            return leaf.detach() if hasattr(leaf, "detach") else leaf
        return fresh(markers.stopped(leaf.node), [leaf], leaf.is_scalar)

    return trees.map_leaves(constant, x)


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise DTypeError(f"a gradient is taken of a function, not of {fn!r}", where=user_line())


def _traced(function: Function, of: Function, kind: str) -> Function:
    """Outside `jit` it is traced anew at each call, and so sees what its function captures."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return (function if ACTIVE.get() else jit(call))(*args, **kwargs)

    functools.update_wrapper(call, of, updated=())
    call.__name__ = f"{kind}_{getattr(of, '__name__', 'function')}"
    return call


def _vjp(fn: Function, primals: dict[str, Any], has_aux: bool) -> tuple[Any, Function, Any]:
    originals: list[tuple[Any, Tracer, Node]] = []

    def watched(leaf: Any, path: str) -> Any:
        if leaf is None or _is_setting(leaf, path):
            return leaf
        node = _as_float(leaf, path)
        own = fresh(markers.distinct(node), [leaf], isinstance(leaf, np.generic | float))
        own.storage.is_argument = isinstance(leaf, Tracer) and leaf.storage.is_argument
        originals.append((leaf, own, own.node))
        return own

    given = tuple(trees.map_leaves(watched, x, name) for name, x in primals.items())
    shape = trees.map_leaves(lambda leaf, _: leaf if isinstance(leaf, Tracer) else None, given)
    before = trees.outline(given)
    value, aux = _with_aux(fn(*given), has_aux)
    if trees.outline(given) != before:
        message = "a function changes a list or dict that it is differentiated by"
        raise ArgumentError(message, hint="change a copy of it", where=user_line())
    for leaf, own, node in originals:
        if own.node is not node and isinstance(leaf, Tracer):
            leaf.write(own.node)
    results = [leaf.node if isinstance(leaf, Tracer) else None for leaf in trees.leaves(value)]

    def pull(cotangent: Any) -> tuple[Any, ...]:
        with located(ORIGIN.get() or user_line()):
            pairs = _paired(value, results, cotangent)
            nodes = [node for *_, node in originals]
            found = iter(pull_back(*pairs, nodes))
        return trees.map_leaves(
            lambda leaf, _: None if leaf is None else fresh(next(found), None, leaf.is_scalar),
            shape,
        )

    return value, pull, aux


def _is_setting(leaf: Any, path: str) -> bool:
    """Whether it is a dataclass's field, or a part of one, that is no float and no array."""
    is_data = isinstance(leaf, Tracer | float | np.floating) or is_array_or_spec(leaf)
    return not is_data and "." in re.sub(r"\[.*?]", "", path)


def _as_float(leaf: Any, path: str) -> Node:
    is_number = isinstance(leaf, int | float | np.generic)
    if is_number or isinstance(leaf, Tracer) or is_array_or_spec(leaf):
        if is_float((node := as_node(leaf)).dtype):
            return node
        hint = "convert it to a float, or leave it out of argnums"
        message = f"a gradient is taken by floats, and {path} is {node.dtype}"
    else:
        hint = "nest its arrays in tuples, lists, dicts or dataclasses, or leave it out of argnums"
        message = f"a gradient is taken by arrays, and {path} is a {type(leaf).__name__}"
    raise DTypeError(message, hint=hint, where=user_line())


def _with_aux(returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise DTypeError("with has_aux, a function must return a pair", where=user_line())
    return (returned[0], returned[1]) if has_aux else (returned, None)


def _seed(value: Any) -> Tracer:
    is_number = isinstance(value, Tracer | int | float | np.generic) or arrays.is_array(value)
    if not is_number:
        hint = "return the rest as a second result, with has_aux=True, or use vjp"
        message = f"grad needs a float scalar, and the function returns a {type(value).__name__}"
        raise DTypeError(message, hint=hint, where=user_line())
    node = as_node(value)
    if node.shape or not is_float(node.dtype):
        hint = "reduce it, as with .sum(), or use vjp" if node.shape else "convert it to a float"
        found = f"{node.dtype} of shape {node.shape}"
        message = f"grad needs a float scalar, and the function returns {found}"
        raise DTypeError(message, hint=hint, where=user_line())
    return fresh(converted(ir.constant(1, F32), node.dtype))


def _paired(
    value: Any, results: list[Node | None], cotangent: Any
) -> tuple[list[Node], list[Node]]:
    """The results that have gradients, and their cotangents. One that is None stands for zeros."""
    wanted = [path for path, _ in trees.named_leaves(value)]
    given = dict(trees.named_leaves(cotangent))
    if given.keys() != set(wanted):
        raise ArgumentError("a cotangent must nest as the function's result does")
    nodes, cotangents = [], []
    for path, node in zip(wanted, results, strict=True):
        if node is not None and is_float(node.dtype) and given[path] is not None:
            own = as_node(given[path], node.dtype)
            if own.shape != node.shape:
                raise ShapeError(
                    f"a cotangent of shape {own.shape} is for a result of {node.shape}"
                )
            nodes.append(node)
            cotangents.append(build.expand(own, node.shape))
    return nodes, cotangents
