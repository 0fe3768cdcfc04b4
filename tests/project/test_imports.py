"""Imports point one way, so each layer can be read knowing only those before it."""

import ast
import graphlib
import subprocess
import sys

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "refuse"

# Each layer's files or packages, and the other layers that it may import. See docs/code.md.
LAYERS = {
    "leaves": ("concurrency dtypes errors index ops phrases sizes", ""),
    "graph": ("ir graph", "leaves"),
    "kernel": ("kernel", "leaves"),
    "passes": ("passes", "leaves graph kernel"),
    "gradients": ("autodiff", "leaves graph passes"),
    "fusion": ("fusion segment", "leaves graph kernel passes"),
    "maths": ("maths", "leaves"),
    "llvm": ("llvm", "leaves kernel maths"),
    "emitters": ("emit_ptx emit_cpu emit_wgsl simulator", "leaves kernel maths llvm"),
    "driver": ("driver", "leaves"),
    "runtime": ("runtime", "leaves kernel driver llvm emitters"),  # to load for cpu and sim
    "schedulers": ("sched", "leaves graph kernel passes fusion runtime"),
    "pipeline": ("compile", "leaves graph kernel passes fusion schedulers runtime"),
    "jit": ("jitting", "leaves graph kernel schedulers pipeline llvm emitters driver runtime"),
    "reports": ("explain", "leaves graph kernel fusion schedulers pipeline emitters runtime jit"),
    "front ends": (
        "frontends",
        "leaves graph kernel passes gradients pipeline runtime jit reports",
    ),
}
# The public surface may import anything, and nothing else may import it.
SURFACE = "__init__ __main__ api cli gradients nn nvfuser pytorch"

LAYER_OF = {name: layer for layer, (names, _) in LAYERS.items() for name in names.split()}
LAYER_OF |= dict.fromkeys(SURFACE.split(), "surface")
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
MODULES = {
    ".".join(("refuse", *file.with_suffix("").parts)).removesuffix(".__init__"): file
    for file in FILES
}


def imports(file):
    """Every dotted name that the file imports, at its top or inside a function."""
    for node in ast.walk(ast.parse((PACKAGE / file).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(file):
    return LAYER_OF.get(file.parts[0].removesuffix(".py"))


def loaded_by(program):
    command = [sys.executable, "-c", f"import sys; {program}; print(*sys.modules)"]
    return set(subprocess.check_output(command, cwd=ROOT, text=True).split())


def test_every_file_has_a_layer():
    assert [file for file in FILES if not layer_of(file)] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = {layer, *LAYERS[layer][1].split()}
    strays = [
        f"{file} imports {name}"
        for file in FILES
        if layer_of(file) == layer
        for name in imports(file)
        if name.split(".")[0] == "refuse"
        if LAYER_OF.get(f"{name}.__init__".split(".")[1]) not in allowed
    ]
    assert strays == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count, and so do those made only for the type checker."""
    needs = {
        module: {x if x in MODULES else x.rpartition(".")[0] for x in imports(file)} & {*MODULES}
        for module, file in MODULES.items()
    }
    order = graphlib.TopologicalSorter(needs).static_order()  # its error names the circle
    assert set(order) == set(MODULES)


@pytest.mark.parametrize(("library", "owner"), [("cuda", "driver.py"), ("llvmlite", "llvm")])
def test_a_native_library_has_one_importer(library, owner):
    users = {file.parts[0] for file in FILES for x in imports(file) if x.split(".")[0] == library}
    assert users == {owner}


def test_importing_refuse_loads_nothing_more():
    assert loaded_by("import refuse") & {*MODULES} == {"refuse", "refuse.concurrency"}


def test_planning_loads_nothing_heavy():
    heavy = {"torch", "jax", "cupy", "cuda.bindings", "llvmlite.binding"}
    planning = "import numpy; from refuse import jit; jit(abs).plan(numpy.ones(9)).explain()"
    assert not heavy & loaded_by(planning)


def test_the_runtime_loads_without_the_compiler():
    runtime = [name for name in MODULES if name.startswith("refuse.runtime")]
    runtime.remove("refuse.runtime.arrays.pytorch")
    loaded = loaded_by(f"import {', '.join(runtime)}")
    layers = {layer_of(MODULES[name]) for name in loaded & {*MODULES} - {"refuse"}}
    assert layers <= {"leaves", "kernel", "driver", "runtime", "llvm"}
    assert not {"llvmlite.binding", "llvmlite.ir", "refuse.kernel.builder"} & loaded
