"""Imports point one way, so each layer can be read knowing only those before it."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "refuse"

# Each layer's files or packages, and the other layers that it may import. See docs/code.md.
LAYERS = {
    "leaves": ("concurrency dtypes errors index ops phrases trees", ""),
    "graph": ("ir", "leaves"),
    "kernel": ("kernel", "leaves"),
    "segments": (
        "writes promotion boundaries simplify operands precision stages storage placement segment",
        "leaves graph kernel",
    ),
    "schedulers": ("sched", "leaves graph kernel segments"),
    "llvm": ("llvm", "leaves kernel"),
    "emitters": ("emit_ptx emit_cpu simulator", "leaves kernel llvm"),
    "driver": ("driver", "leaves"),
    "runtime": ("runtime", "leaves graph kernel segments schedulers llvm emitters driver"),
    "reports": ("explain", "leaves graph kernel segments schedulers emitters runtime"),
    "front ends": ("frontends", "leaves graph kernel segments schedulers runtime reports"),
}
# The public surface may import anything, and nothing else may import it.
SURFACE = "__init__ __main__ api demo nn nvfuser pytorch"

LAYER_OF = {name: layer for layer, (names, _) in LAYERS.items() for name in names.split()}
LAYER_OF |= dict.fromkeys(SURFACE.split(), "surface")
FILES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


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


@pytest.mark.parametrize(("library", "owner"), [("cuda", "driver.py"), ("llvmlite", "llvm")])
def test_a_native_library_has_one_importer(library, owner):
    users = {file.parts[0] for file in FILES for x in imports(file) if x.split(".")[0] == library}
    assert users == {owner}


def test_importing_refuse_loads_nothing_heavy():
    program = "import sys, refuse; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True)
    assert not {"torch", "jax", "cupy", "cuda.bindings", "llvmlite.binding"} & set(loaded.split())
