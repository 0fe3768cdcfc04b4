"""Finding the part of an argument that a function changes, so that the rest is left alone."""

from dataclasses import replace

from refuse import ir, sizes as sz
from refuse.graph import scatters, views
from refuse.ir import New, Node

Box = tuple[range, ...]


def trim_writes(graph: ir.Graph) -> ir.Graph:
    """Each write into an argument becomes a write of the smallest box that holds all changes."""
    writes = [_writes(output) for output in graph.outputs]
    mixed = (chain for chain in writes if any(isinstance(x, ir.Scatter) for x in chain))
    if slices := {x for chain in mixed for x in chain if not isinstance(x, ir.Scatter)}:

        def rule(old: Node, new: New) -> Node:
            node = ir.rebuilt(old, new)
            return _as_scatter(node) if old in slices else node

        graph = ir.rewrite(graph, rule)
    return replace(graph, outputs=tuple(map(_trimmed, graph.outputs)))


def _writes(output: ir.Output) -> list[Node]:
    """The scatters and the assignments to slices that lead to it from the argument, if any do."""
    chain, node = [], output.node
    while output.overwrites and node is not output.overwrites:
        chain.append(node)
        if isinstance(node, ir.Scatter):
            node = node.target
        elif update := _as_update(node):
            node = update[0]
        else:
            return []
    return chain


def _as_scatter(node: Node) -> Node:
    """Beside a scatter no box holds all changes, so each slice is written by itself."""
    if not (update := _as_update(node)):
        return node
    old, box = update
    positions = views.sliced(scatters.flat_positions(node.shape), box)
    return scatters.scatter("assign", old, positions, views.sliced(node, box), distinct=True)


def _trimmed(output: ir.Output) -> ir.Output:
    updates = list(map(_as_update, _writes(output)))
    boxes = [update[1] for update in updates if update]
    if not boxes or len(boxes) < len(updates):
        return output
    corner = tuple(min(r.start for r in axis) for axis in zip(*boxes, strict=True))
    ends = (max(r.stop for r in axis) for axis in zip(*boxes, strict=True))
    sizes = tuple(end - start for start, end in zip(corner, ends, strict=True))
    part = ir.Slice(output.node, corner, (1,) * len(sizes), sizes, origin=output.node.origin)
    return replace(output, node=part, corner=corner)


def _as_update(node: Node) -> tuple[Node, Box] | None:
    """An array that this one equals outside of a box. Assignments to slices take these forms."""
    match node:
        case ir.Pointwise(op="where", args=(ir.Pad(fill=ir.Constant(value=False)) as mask, _, old)):
            sides = zip(mask.before, mask.source.shape, strict=True)
            return old, tuple(sz.span(start, n) for start, n in sides)
        case ir.Concat(parts=(_, _)):
            for kept, changed in (0, 1), (1, 0):
                if _stays(node, kept):
                    box, start = [sz.span(0, n) for n in node.shape], node.starts[changed]
                    box[node.axis] = sz.span(start, node.parts[changed].shape[node.axis])
                    return node.parts[kept].operands[0], tuple(box)
    return None


def _stays(whole: ir.Concat, k: int) -> bool:
    """Whether part `k` is a slice that lands where it was taken from."""
    part = whole.parts[k]
    place = tuple(whole.starts[k] if axis == whole.axis else 0 for axis in range(whole.ndim))
    if not isinstance(part, ir.Slice) or not sz.same(part.source.shape, whole.shape):
        return False
    return sz.same((part.starts, part.steps), (place, (1,) * whole.ndim))
