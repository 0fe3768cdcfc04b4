"""The names in a function's bytecode, which say what it might read or assign."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

from refuse.errors import Origin

EVERY = "*"
_READS_ANY_ATTRIBUTE = {"vars", "__dict__", "asdict", "astuple", "attrgetter"}
_SIMPLE_LOADS = {"LOAD_CONST", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF"}
_ONLY_SHOWS = {"RAISE_VARARGS", "FORMAT_VALUE", "FORMAT_SIMPLE", "print"}


@dataclass
class Mentions:
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)  # those that it reads
    assigned: set[str] = field(default_factory=set)  # those that it sets
    probed: set[str] = field(default_factory=set)  # those that it spells out for `getattr`
    opened: set[str] = field(default_factory=set)  # globals, or EVERY: it may read any attribute
    beside_type: set[str] = field(default_factory=set)  # what it may compare a `type(x)` with
    typed: set[str] = field(default_factory=set)  # each `x` whose type it may look up in a table
    type_checks: set[Origin] = field(default_factory=set)  # each line whose `type(x)` may matter
    identity_checks: set[str] = field(default_factory=set)  # "is" and "id", if it uses them

    def add(self, more: Mentions) -> None:
        for kind, names in vars(more).items():
            getattr(self, kind).update(names)

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


@functools.lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    found, steps = Mentions(), list(dis.get_instructions(code))
    for step in steps:
        if step.opname == "IMPORT_NAME":
            found.imports.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            found.globals.add(step.argval)
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            found.assigned.add(step.argval)
        elif step.opcode in dis.hasname:
            found.attributes.add(step.argval)
    is_matching = any(step.opname == "MATCH_CLASS" for step in steps)
    if is_matching or _READS_ANY_ATTRIBUTE & (found.globals | found.attributes):
        found.opened.add(EVERY)
    for k, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL" and step.argval in ("getattr", "hasattr"):
            _read_getattr(steps[k + 1 :], found)
    found.identity_checks |= found.globals & {"id"}
    if any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(steps)):
        found.identity_checks.add("is")
    if "type" in found.globals:
        _find_type_checks(steps, found, code.co_filename)
    for inner in filter(inspect.iscode, code.co_consts):
        found.add(mentions(inner))
    return found


def _read_getattr(steps: list[dis.Instruction], found: Mentions) -> None:
    """`steps` start with its arguments."""
    holder, rest = steps[0], itertools.takewhile(lambda x: "CALL" not in x.opname, steps[1:])
    name = [*itertools.dropwhile(lambda x: x.opname == "LOAD_ATTR", rest)]  # and the default
    if name and name[0].opname == "LOAD_CONST" and all(x.opname in _SIMPLE_LOADS for x in name):
        found.probed.add(str(name[0].argval))
    else:
        found.opened.add(holder.argval if holder.opname == "LOAD_GLOBAL" else EVERY)


def _find_type_checks(steps: list[dis.Instruction], found: Mentions, file: str) -> None:
    lines: dict[int | None, set[str]] = defaultdict(set)
    for step in steps:
        line = lines[step.positions.lineno if step.positions else None]
        line.update((step.opname, step.argval if step.opcode in dis.hasname else ""))
    for k, (step, argument) in enumerate(itertools.pairwise(steps)):
        line = lines[step.positions.lineno if step.positions else None]
        is_type = (step.opname, step.argval) == ("LOAD_GLOBAL", "type")
        if not is_type or argument.argval == "self" or line & _ONLY_SHOWS:
            continue
        found.type_checks.add(Origin(file, (step.positions and step.positions.lineno) or 0))
        if "__name__" in line:
            continue
        found.beside_type.update(line)
        if not line & {"IS_OP", "COMPARE_OP"}:
            found.typed.add(str(argument.argval))
        following = [x.opname for x in steps[k + 2 : k + 5] if "CALL" not in x.opname]
        if following[:1] == ["STORE_FAST"]:
            found.beside_type.update(found.attributes & {"ndarray"})  # it is compared later
