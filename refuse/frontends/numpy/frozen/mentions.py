"""The names in a function's bytecode, which say what it might read or assign."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType

_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_ONLY_SHOWS = {"RAISE_VARARGS", "FORMAT_VALUE", "FORMAT_SIMPLE", "__name__", "print"}


@dataclass
class Mentions:
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)  # those that it reads
    assigned: set[str] = field(default_factory=set)  # those that it sets
    probed: set[str] = field(default_factory=set)  # strings that it may give to `hasattr`
    beside_type: set[str] = field(default_factory=set)  # what it may compare a `type(x)` with
    typed: set[str] = field(default_factory=set)  # each `x` whose type it may look up in a table

    def add(self, more: Mentions) -> None:
        for kind, names in vars(more).items():
            getattr(self, kind).update(names)

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))

    @property
    def reads_any_attribute(self) -> bool:
        return bool(_READS_ANY_ATTRIBUTE & self.globals or _READS_ANY_ATTRIBUTE & self.attributes)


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
    if found.globals & {"getattr", "hasattr"}:
        found.probed.update(x for x in code.co_consts if type(x) is str and x.isidentifier())
    if "type" in found.globals:
        _find_type_checks(steps, found)
    for inner in filter(inspect.iscode, code.co_consts):
        found.add(mentions(inner))
    return found


def _find_type_checks(steps: list[dis.Instruction], found: Mentions) -> None:
    lines: dict[int | None, set[str]] = defaultdict(set)
    for step in steps:
        line = lines[step.positions.lineno if step.positions else None]
        line.update((step.opname, step.argval if step.opcode in dis.hasname else ""))
    for step, argument in itertools.pairwise(steps):
        line = lines[step.positions.lineno if step.positions else None]
        is_type = (step.opname, step.argval) == ("LOAD_GLOBAL", "type")
        if not is_type or argument.argval == "self" or line & _ONLY_SHOWS:
            continue
        found.beside_type.update(line)
        if not line & {"IS_OP", "COMPARE_OP"}:  # so it is compared later, or looked up
            found.beside_type.update(found.attributes & {"ndarray"})
            found.typed.add(str(argument.argval))
