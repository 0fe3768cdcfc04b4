"""How reports write quantities, lists and the graph's values."""

import os
import re
from collections.abc import Sequence

from refuse import ir
from refuse.dtypes import SHORT_NAMES
from refuse.errors import Origin
from refuse.ir import Node, is_widening

MAX_LISTED = 6


def _scaled(number: float, units: Sequence[str]) -> str:
    """To three digits, in units that are each a thousand times the last."""
    number, scale = float(f"{number:.3g}"), 0
    while number >= 1000 and scale < len(units) - 1:
        number, scale = number / 1000, scale + 1
    return f"{number:,g} {units[scale]}"


def amount(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def work(flops: float) -> str:
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def number(value: float) -> str:
    return str(int(value)) if abs(value) < 1e9 and value % 1 == 0 else f"{value:.4g}"


def shortened(reason: str) -> str:
    """With its millions of bytes written like the report's other amounts."""
    return re.sub(r"(\d+(?:,\d{3}){2,}) B\b", lambda x: amount(int(x[1].replace(",", ""))), reason)


def listed(items: Sequence[object], conjunction: str = "and") -> str:
    """As in "a, b and c"."""
    names = list(map(str, items))
    if len(names) > MAX_LISTED:
        names[MAX_LISTED - 1 :] = [f"{len(names) - MAX_LISTED + 1} more"]
    if len(names) <= 1:
        return "".join(names)
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def printable(text: str) -> str:
    """A user's text on one line, with no character that a terminal or a parser would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def place(origin: Origin) -> str:
    return printable(f"{os.path.basename(origin.file)}:{origin.line}")


def array_type(node: Node) -> str:
    return f"{SHORT_NAMES[node.dtype]}[{','.join(map(str, node.shape))}]"


def is_plumbing(node: Node) -> bool:
    """Whether the node only hands its operand on, and so is nothing that the user wrote."""
    if isinstance(node, ir.Copy):
        return not (node.boundary or node.aligned)
    return is_widening(node) or ir.op_name(node) == "demote"


def mention(node: Node) -> str:
    """As in "the sum at model.py:12"."""
    while is_plumbing(node) and node.operands[0].operands:
        node = node.operands[0]
    return f"the {ir.op_name(node)}" + (f" at {place(node.origin)}" if node.origin else "")
