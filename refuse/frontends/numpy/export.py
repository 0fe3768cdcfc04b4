"""Exporting a function: planning for every size in range, compiling, and writing the file."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from refuse import ir, sizes as sz
from refuse.compile import assemble
from refuse.errors import UnsupportedError, warn
from refuse.frontends import template_of
from refuse.frontends.numpy.attempts import Attempts, TraceFunction
from refuse.frontends.numpy.calls import (
    Invocation,
    is_array_or_spec,
    named_parameters,
    positional_names,
)
from refuse.frontends.numpy.dispatcher import Dispatcher
from refuse.frontends.numpy.previews import device_of
from refuse.jitting import backends
from refuse.jitting.kernels import translate_all
from refuse.jitting.plans import PlanCache
from refuse.jitting.variants import Variant, all_variants, in_a_line
from refuse.kernel.target import H100
from refuse.runtime.arguments import FLOATS, is_host_value
from refuse.runtime.call import content_key
from refuse.runtime.executable import Code, Executable
from refuse.runtime.exported import archive, as_path, hardware, records
from refuse.runtime.exported.literals import literal, nest
from refuse.sizes.formulas import Writer
from refuse.sizes.region import Region
from refuse.sizes.template import Template, arrays
from refuse.sizes.tree import Tree

QUIET_SECONDS = 2.0  # between two lines of progress


def export(dispatcher: Dispatcher, call: Invocation, path: Any, arch: str | None) -> None:
    if arch is None:
        device = device_of(dispatcher, call)
        arch = dispatcher.plans.emitter(device).target.arch if device else H100.arch
    attempts = Attempts(call, dispatcher.watch, is_watched=True)
    attempts.with_constants(partial(_write, as_path(path), call, arch, dispatcher.plans))


def _write(
    path: Path, call: Invocation, arch: str, plans: PlanCache[Any], trace: TraceFunction
) -> None:
    emitter, template = backends.emitter_for(arch), template_of(call.inputs)
    manifest: dict[str, Any]
    manifest = {"format": "refuse", "version": archive.VERSION, "name": call.name, "arch": arch}
    if arch == "cpu":
        manifest["processor"] = hardware.processor()
    manifest |= _parameters(call, template)
    with archive.writing(path) as members:
        members[archive.MANIFEST] = b""  # so that it comes first
        contents = _Contents(call, members, {"cpu": ".o", "webgpu": ".wgsl"}.get(arch, ".ptx"))
        plan = partial(plans.schedule_for, target=emitter.target)
        planned, translate = [], partial(contents.trace, trace)
        for region, outcome, waiting in all_variants(template, translate, plan):
            planned.append((region, outcome))
            contents.show(f"planned {len(planned)} variants, and {waiting} or more remain")
        failures = [(region, x) for region, x in planned if isinstance(x, Exception)]
        if len(failures) == len(planned):
            raise failures[0][1]

        def variant_record(variant: Variant, load: Any, writer: Writer) -> dict[str, str]:
            guards = len(variant.region.guards)
            executable = assemble(variant.plan, partial(translate_all, emitter))
            assert len(variant.region.guards) == guards, "a guard came after planning"
            return {"variant": load(sz.replaced(executable, writer.ref), writer.ref)}

        tree = Tree(len(template.dims))
        for done, (region, outcome) in enumerate(planned):
            contents.show(f"compiled {done} of {len(planned)} variants")
            if isinstance(outcome, Exception):
                tree.graft(region.guards, partial(_error_record, outcome))
            else:
                tree.graft(region.guards, partial(variant_record, *outcome))
        manifest |= {"kernels": contents.kernels, "constants": contents.constants}
        members[archive.MANIFEST] = archive.as_json(manifest | {"tree": records.write_tree(tree)})
        contents.warn_of_floats()
        _warn_of_failures(call.name, failures)


def _parameters(call: Invocation, template: Template) -> dict[str, Any]:
    numbers, floats = count(), []

    def leaf(value: Any, path: str) -> dict[str, Any]:
        if is_array_or_spec(value):
            return {"array": next(numbers)}
        if is_host_value(value) and type(value) not in FLOATS:
            hint = "draw the numbers outside the function, and pass them as an array"
            raise UnsupportedError(f"{path} is a Generator, which a file cannot take", hint=hint)
        if type(value) not in FLOATS:
            return {"constant": literal(value, path)}
        floats.append(path)
        return {"float": type(value).__name__}

    arguments = {name: nest(value, leaf, name) for name, value in call.named}
    described = [
        {
            "name": x.name,
            "dtype": x.dtype.name,
            "shape": template.terms[shape],
            "strides": template.terms[strides],
            "misalignment": x.misalignment,
        }
        for x, (shape, strides) in zip(call.inputs, arrays(template.ranks), strict=True)
    ]
    return {
        "positional": positional_names(call.fn, len(call.args)),
        "gathered": [name for name in call.kwargs if name not in named_parameters(call.fn)],
        "arguments": arguments,
        "arrays": described,
        "floats": floats,
        "dims": list(map(asdict, template.dims)),
    }


def _error_record(error: Exception, writer: Writer) -> dict[str, str]:
    return {"error": in_a_line(error)}


def _warn_of_failures(name: str, failures: list[tuple[Region, Exception]]) -> None:
    if failures:
        (region, error), *others = failures
        sizes = ", ".join(map(str, region.tightest_guards()))
        if others:
            sizes += ", and at other sizes"
        message = f"{name} fails wherever {sizes}, and so will the file: {in_a_line(error)}"
        warn(message, hint="if those sizes never occur, leave them out of the Dims")


class _Contents:
    """The members of a file. Variants share the kernels and the constants that are the same."""

    def __init__(self, call: Invocation, members: dict[str, bytes], suffix: str) -> None:
        self.name, self.members, self.suffix = call.name, members, suffix
        self.floats = [(name, x) for name, x in call.leaves if type(x) in FLOATS]
        self.kernels: list[dict[str, Any]] = []
        self.constants: list[dict[str, Any]] = []
        self._numbers: dict[Any, int] = {}
        self._variants, self._specialized = count(), set[int]()
        self._shown = time.monotonic()

    def trace(
        self, trace: TraceFunction, numbers: list[int], region: Region | None
    ) -> tuple[ir.Graph, Any]:
        traced, _ = trace(numbers, region)
        graph, captured, convention, specialized, _ = traced
        constants = list(map(self._constant, captured))

        def store(executable: Executable, ref: Callable[[Any], Any]) -> str:
            self._specialized.update(specialized)
            floats = [(k, self.floats[k][1]) for k in specialized]
            with_refs = convention.with_slots(partial(map, ref))
            stored = records.Stored(executable, with_refs, constants, floats)
            file = f"variants/{next(self._variants)}.json"
            self.members[file] = archive.as_json(records.write_variant(stored, self._kernel))
            return file

        return graph, store

    def _constant(self, array: NDArray[Any]) -> int:
        key = content_key(array)
        if key not in self._numbers:
            self._numbers[key] = number = len(self.constants)
            file = f"constants/{number}.npy"
            self.constants.append({"file": file, "dtype": array.dtype.name, "shape": array.shape})
            self.members[file] = archive.as_npy(array)
        return self._numbers[key]

    def _kernel(self, code: Code) -> int:
        key = code.text, repr(records.write_kernel(code.kernel, ""))
        if key not in self._numbers:
            self._numbers[key] = number = len(self.kernels)
            file = f"kernels/{number}{self.suffix}"
            self.kernels.append(records.write_kernel(code.kernel, file))
            self.members[file] = code.text
        return self._numbers[key]

    def show(self, progress: str) -> None:
        if time.monotonic() - self._shown > QUIET_SECONDS:
            self._shown = time.monotonic()
            logging.getLogger("refuse").warning("refuse: exporting %s, %s", self.name, progress)

    def warn_of_floats(self) -> None:
        for name, value in (self.floats[k] for k in sorted(self._specialized)):
            message = f"{self.name} reads the value of {name}, so the file takes only {value!r}"
            warn(message, hint="compute with it, and do not branch on it or use it as an exponent")
