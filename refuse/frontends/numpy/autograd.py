"""A jitted call as one node of PyTorch's autograd graph.

The forward kernels also store the products that the gradient needs, and the backward kernels
compute all else again. They run as such a node themselves, so gradients of gradients work too.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from refuse import ir
from refuse.autodiff import pull_back
from refuse.autodiff.tape import Tape
from refuse.dtypes import is_float
from refuse.errors import UnsupportedError
from refuse.frontends import as_input
from refuse.index import dense_strides
from refuse.ir import Node
from refuse.jitting.plans import PlanCache
from refuse.passes.chains.recompute import DEEPEST_PRODUCT
from refuse.runtime.arguments import Arguments
from refuse.runtime.arrays.pytorch import LIBRARY, is_recorded
from refuse.runtime.call import Call
from refuse.runtime.executable import Executable


class Recorded:
    """A graph whose inputs are these `arrays` and then constants. It stands in for a `Call`."""

    def __init__(self, graph: ir.Graph, arrays: Sequence[Any], plans: PlanCache[Any]) -> None:
        self.plans, self.inputs = plans, graph.inputs[: len(arrays)]
        self.wanted = [k for k, x in enumerate(arrays) if is_recorded(x)]
        self.arguments = [self.inputs[k] for k in self.wanted]
        fresh = [output for output in graph.outputs if not output.overwrites]
        written = [output for output in graph.outputs if output.overwrites]
        self._check(written)
        self.count, results = len(fresh), [output.node for output in fresh]
        floats = [node for node in results if is_float(node.dtype)]
        gradients = pull_back(floats, list(map(_placeholder, floats)), self.arguments)
        needed = set(ir.ancestors(gradients))
        # PyTorch notices if a tensor changes before the backward pass. Other arrays are copied.
        changing = {output.overwrites for output in written}
        changing |= {x for x, y in zip(self.inputs, arrays, strict=True) if not torch.is_tensor(y)}
        self.saved = [k for k, x in enumerate(self.inputs) if x in needed and x not in changing]
        copies = [x for x in self.inputs if x in needed and x in changing]
        self.residuals = _worth_storing(graph, gradients) + copies
        self.results = results + self.residuals
        self.varying = Tape(self.results, self.arguments).wanted
        self.graph = replace(graph, outputs=(*map(ir.Output, self.results), *written))
        self._backward: dict[Any, Call | Recorded] = {}

    def _check(self, written: list[ir.Output]) -> None:
        varying = Tape([output.node for output in written], self.arguments).wanted
        for old, new in ((x.overwrites, x.node) for x in written):
            if old and (old in self.arguments or new in varying):
                message = f"autograd would miss a write into {old.name}, which needs a gradient"
                hint = "return the new value, or write its refuse.stop_gradient, or use no_grad()"
                raise UnsupportedError(message, hint=hint)

    def load(self, make: Callable[[], Call]) -> "Recorded":
        with torch.no_grad():
            self.call = make()
        if self.call.kind is not LIBRARY:
            name = self.arguments[0].name
            message = f"{name} requires grad, and the results would be no tensors to carry that"
            raise UnsupportedError(message, hint="pass a tensor as the first array, or detach()")
        self.kind, self.program = self.call.kind, self.call.program
        return self

    def run(self, given: Sequence[Any], addresses: list[int], scalars: Sequence[Any]) -> list[Any]:
        return list(_Node.apply(self, addresses, scalars, *given)[: self.count])

    def backward(self, kept: list[Any], cotangents: Sequence[Any], scalars: Any) -> list[Any]:
        """From the saved inputs and the residuals, the gradient of each wanted input."""
        present = [k for k, x in enumerate(cotangents) if x is not None]
        given = Arguments([*kept, *(cotangents[k].resolve_neg() for k in present)], {})
        key = (*present, None, *given.key)
        if key not in self._backward:
            self._backward[key] = self._compile(present, given.arrays)
        return self._backward[key].run(given.arrays, given.addresses, scalars)

    def _compile(self, present: list[int], arrays: list[Any]) -> "Call | Recorded":
        olds = [*(self.inputs[k] for k in self.saved), *self.residuals]
        inputs = [
            as_input(x, "saved" if k < len(olds) else "cotangent") for k, x in enumerate(arrays)
        ]
        results = [self.results[k] for k in present]
        gradients = pull_back(results, inputs[len(olds) :], self.arguments)
        stored: dict[Node, Node] = dict(zip(olds, inputs, strict=False))
        constants = self.graph.inputs[len(self.inputs) :]
        graph = replace(
            self.graph, inputs=(*inputs, *constants), outputs=tuple(map(ir.Output, gradients))
        )
        graph = ir.rewrite(graph, lambda old, new: stored.get(old) or ir.rebuilt(old, new))
        again = Recorded(graph, arrays, self.plans) if any(map(is_recorded, arrays)) else None

        def load(executable: Executable, _: Any) -> Call | Recorded:
            def make() -> Call:
                return Call(executable, self.call.device, arrays, self.program.constants)

            return again.load(make) if again else make()

        with self.plans.lock:
            return self.plans.fixed(again.graph if again else graph, load, self.call.device).loaded


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Recorded, addresses: list[int], scalars: Any, *given: Any) -> Any:
        results = own.call.run(given, addresses, scalars)
        ctx.own, ctx.scalars = own, scalars
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(given[k] for k in own.saved), *results[own.count :])
        pairs = zip(results, own.results, strict=True)
        ctx.mark_non_differentiable(*(x for x, node in pairs if node not in own.varying))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        own, found = ctx.own, {}
        if any(x is not None for x in cotangents):
            gradients = own.backward(list(ctx.saved_tensors), cotangents, ctx.scalars)
            found = dict(zip(own.wanted, gradients, strict=True))
        return None, None, None, *map(found.get, range(len(own.inputs)))


def _placeholder(like: Node) -> Node:
    return ir.Input(like.shape, like.dtype, dense_strides(like.shape))


def _worth_storing(graph: ir.Graph, gradients: list[Node]) -> list[Node]:
    """The products that the gradients need, unless a chain would sooner make them again."""
    forward, found = set(graph.nodes), []
    seen, stack = set(gradients), list(gradients)
    users: dict[Node, set[Node]] = {}
    while stack:
        node = stack.pop()
        is_product = isinstance(node, ir.Matmul) and node in forward
        if is_product and not _is_virtual(node):
            found.append(node)
            continue
        for operand in node.operands:
            users.setdefault(operand, set()).add(node)
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)

    def narrowest(node: Node) -> Node:
        """The product, or the conversion that is all the gradients see of it."""
        best = node
        while len(users.get(node, ())) == 1 and node not in gradients:
            (node,) = users[node]
            if node not in forward or not isinstance(node, ir.Pointwise | ir.Reshape):
                break
            is_smaller = node.size == best.size and node.nbytes < best.nbytes
            if is_smaller and is_float(node.dtype):
                best = node
        return best

    return list(dict.fromkeys(map(narrowest, sorted(found, key=lambda node: node.serial))))


def _is_virtual(product: Node) -> bool:
    is_shallow = product.operands[0].shape[-1] <= DEEPEST_PRODUCT
    return is_shallow and product.size > sum(x.size for x in product.operands)
