"""Graphs, stages, buffers and segments as text, for tests to compare and for people to read.

A graph numbers its values in order, and writes constants in place:

    x: f32[4, 8] = input
    v0: f32[4, 8] = multiply(x, f32(2.0))
    v1: f32[4, 1] = reduce(add, v0, axes=[1])
    return v1

Stages are printed without their graph, so they are named for what they are: `sum`, `sum2`, `out0`.
"""

import dataclasses
import re
import textwrap
from collections import Counter

from refuse import ir
from refuse.dtypes import SHORT_NAMES
from refuse.index import dense_strides

IMPLIED_BY_THE_TYPE = {"type", "sizes", "length", "name"}
REMAINDER = re.compile(r"(?<![\w*])(?<!- )(\w+) - (\d+)\*\(\1 // \2\)")  # as an index writes it


def assert_text(actual, expected):
    """`expected` may be indented, and have its quotes on lines of their own."""
    assert actual == textwrap.dedent(expected).strip(), f"it is\n{actual}\n"


def type_text(node):
    return f"{SHORT_NAMES[node.dtype]}{list(node.shape)}"


# Graphs


def graph_names(graph):
    names = _argument_names(graph)
    computed = (x for x in graph.nodes if x not in names and not isinstance(x, ir.Constant))
    return names | {node: f"v{k}" for k, node in enumerate(computed)}


def graph_text(graph, notes=None):
    """`notes` has a remark for the lines of some nodes."""
    names, lines = graph_names(graph), []
    for node, name in names.items():
        note = f"  # {notes[node]}" if notes and node in notes else ""
        lines.append(f"{name}: {type_text(node)} = {_definition(node, names)}{note}")
    for output in graph.outputs:
        value = _value(output.node, names)
        if output.overwrites:
            corner = f" at {list(output.corner)}" if output.corner else ""
            lines.append(f"write {value} over {names[output.overwrites]}{corner}")
        else:
            strides = "" if output.strides is None else f" with strides {list(output.strides)}"
            lines.append(f"return {value}{strides}")
    return "\n".join(lines)


def _argument_names(graph):
    names = {node: node.name or f"in{k}" for k, node in enumerate(graph.inputs)}
    return names | {node: f"s{k}" for k, node in enumerate(graph.scalars)}


def _definition(node, names):
    head, arguments = type(node).__name__.lower(), []
    for field in dataclasses.fields(node):
        if field.name not in node.__match_args__ or field.name in IMPLIED_BY_THE_TYPE:
            continue
        value = getattr(node, field.name)
        usual = dense_strides(node.shape) if field.name == "strides" else field.default
        if field.name == "op" and isinstance(node, ir.Pointwise):
            head = value
        elif field.name == "op":
            arguments.append(value)
        elif isinstance(value, ir.Node):
            arguments.append(_value(value, names))
        elif field.name in ("args", "parts", "indices"):
            arguments += [_value(operand, names) for operand in value]
        elif value != usual:
            arguments.append(f"{field.name}={list(value) if isinstance(value, tuple) else value}")
    return f"{head}({', '.join(arguments)})" if arguments else head


def _value(node, names):
    if isinstance(node, ir.Constant):
        return f"{SHORT_NAMES[node.dtype]}({node.value})"
    return names[node]


# Stages and their buffers


def stage_names(staged):
    names = _argument_names(staged.graph)
    names |= {node: f"out{k}" for k, node in enumerate(staged.results) if _is_plain_copy(node)}
    names |= {node: f"{names[result]}_back" for result, node in staged.write_backs.items()}
    counts = Counter()
    for node in (*staged.parts, *staged.stages):
        if node not in names:
            op = ir.op_name(node)
            counts[op] += 1
            names[node] = op if counts[op] == 1 else f"{op}{counts[op]}"
        for k, part in enumerate(staged.parts.get(node, ())):
            names[part] = f"{names[node]}_part{k}"
    return names


def stages_text(staged):
    """Each stage with its reason, the ops that it inlines, and the elements that it reads."""
    names, lines = stage_names(staged), []
    for node, stage in staged.stages.items():
        lines.append(f"{names[node]}: {type_text(node)}, since {stage.reason}")
        inlined = (x for x in reversed(stage.inlined) if x.operands and x is not node)
        if ops := [ir.op_name(x) for x in inlined if not isinstance(x, ir.View)]:
            lines.append(f"  inlines {', '.join(ops)}")
        if reads := [_element(names[x.node], x.index, x.mask) for x in stage.reads]:
            lines.append(f"  reads {', '.join(sorted(reads))}")
    return "\n".join(lines)


def bindings_text(staged, bindings):
    """Where each value would lie. Temporary buffers are numbered as they appear."""
    temporaries, lines = {}, []
    for node, name in stage_names(staged).items():
        if binding := bindings.get(node):
            buffer = binding.buffer.name
            if buffer.startswith("tmp"):
                buffer = temporaries.setdefault(buffer, f"tmp{len(temporaries)}")
            offset = f" + {binding.offset}" if binding.offset else ""
            layout = f"{SHORT_NAMES[binding.buffer.dtype]}, strides {list(binding.strides)}"
            lines.append(f"{name}: {type_text(node)} in {buffer}{offset} as {layout}")
    return "\n".join(lines)


def _is_plain_copy(node):
    return isinstance(node, ir.Copy) and not (node.boundary or node.aligned)


def _element(name, index, mask):
    condition = f" if {' and '.join(f'{i} >= 0' for i in mask)}" if mask else ""
    return REMAINDER.sub(r"\1 % \2", f"{name}{list(index)}{condition}")


# Segments


def segments_text(staged, segmentation):
    """Each member of a space is shown at the point of its own loop nest that (row, col) visits."""
    names, lines = stage_names(staged), []
    for number, segment in enumerate(segmentation.segments):
        lines.append(f"segment {number}")
        for space in segment.spaces:
            size = f"{space.row.extent} x {space.col.extent}"
            lines.append(f"  space {size}, from {names[space.root.node]}")
            for node in sorted(space.members, key=staged.order.get):
                member = space.members[node]
                facts = [member.role.value]
                if member.col != space.col:
                    facts.append(f"with {member.col.extent} columns of its own")
                if node in segmentation.stored:
                    facts.append("stored")
                place = _element(names[node], member.index, member.mask)
                lines.append(f"    {place}: {', '.join(facts)}")
    return "\n".join([*lines, *_cuts(names, segmentation)])


def outline_text(staged, segmentation):
    """Only which stages each segment has, with a bar between its spaces, and the cuts."""
    names, lines = stage_names(staged), []
    for number, segment in enumerate(segmentation.segments):
        spaces = (sorted(space.members, key=staged.order.get) for space in segment.spaces)
        listed = " | ".join(", ".join(map(names.get, members)) for members in spaces)
        lines.append(f"segment {number}: {listed}")
    return "\n".join([*lines, *_cuts(names, segmentation)])


def _cuts(names, segmentation):
    return sorted(f"cut {names[x.value]} -> {names[x.user]}: {x.reason}" for x in segmentation.cuts)
