"""`grad`, `value_and_grad`, `vjp` and `stop_gradient`. Outside `jit`, each call is jitted."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refuse import ir
from refuse.api import jit
from refuse.autodiff.tape import converted
from refuse.dtypes import F32, is_float
from refuse.errors import ArgumentError, DTypeError, user_line
from refuse.frontends.numpy.operands import as_node
from refuse.frontends.numpy.pullback import Pullback, call_watched
from refuse.frontends.numpy.recording import ACTIVE
from refuse.frontends.numpy.tracer import Tracer, fresh
from refuse.graph import build, markers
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

        def of_chosen(*chosen: Any) -> tuple[Any, Any]:
            own = dict(zip(places, chosen, strict=True))
            return _with_aux(fn(*(own.get(k, x) for k, x in enumerate(args)), **kwargs), has_aux)

        chosen = {f"argument {k}": args[k] for k in places}
        value, pull, aux = call_watched(of_chosen, chosen)
        found = pull(_seed(value))
        gradient = found[0] if type(argnums) is int else found
        return ((value, aux) if has_aux else value), gradient

    return _traced(both, fn, "value_and_grad")


def vjp(fn: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from a cotangent of that to one for each of the primals.

    With `has_aux`, the second part of what `fn` returns comes third.
    """
    _check_callable(fn)

    @functools.wraps(fn, updated=())
    def watched(*primals: Any) -> tuple[Any, Pullback, Any]:
        named = {f"argument {k}": x for k, x in enumerate(primals)}
        return call_watched(lambda *given: _with_aux(fn(*given), has_aux), named)

    value, pull, aux = watched(*primals) if ACTIVE.get() else _in_two_calls(watched, primals)
    return (value, pull, aux) if has_aux else (value, pull)


def _in_two_calls(watched: Function, primals: Sequence[Any]) -> tuple[Any, Function, Any]:
    """The first copies all that it reads, draws' keys too. The second has the same graph."""
    pulls: list[Pullback] = []

    @functools.wraps(watched, updated=())
    def forward(*primals: Any) -> Any:
        value, pull, aux = watched(*primals)
        pulls.append(pull)
        return value, [fresh(build.with_rank(leaf, 1)) for leaf in pull.leaves], aux

    def backward(kept: list[Tracer], cotangent: Any) -> Any:
        pairs = zip(pulls[-1].leaves, kept, strict=True)
        leaves = {leaf: build.reshape(copy.node, leaf.shape) for leaf, copy in pairs}
        return pulls[-1].over(leaves)(cotangent)

    value, kept, aux = jit(forward)(*primals)
    return value, functools.partial(jit(backward, dynamic=False), kept), aux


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
