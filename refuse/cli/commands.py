"""The command line: `python -m refuse <command>`."""

import argparse
import ast
import functools
import importlib
import inspect
import os
import platform
import re
import runpy
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

import refuse
from refuse import driver
from refuse.api import Jitted
from refuse.cli import demo
from refuse.dtypes import SHORT_NAMES, is_float
from refuse.errors import ArgumentError, RefuseError
from refuse.explain.words import amount
from refuse.jitting import backends
from refuse.llvm import native
from refuse.phrases import counted
from refuse.runtime import devices, disk
from refuse.runtime.arrays.spec import Spec

MAX_ELEMENTS = {"sim": 2**24, "real": 2**31}  # of an array that is made up for a profile
PACKAGES = ("numpy", "llvmlite", "ml_dtypes", "cuda-bindings", "torch")

_DTYPES = {name: dtype for dtype, short in SHORT_NAMES.items() for name in (short, dtype.name)}
_ARRAY = re.compile(r"(\w+)\[([\d,\s]*)\](?::\[([-\d,\s]*)\])?")


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return options.pop("run")(**options) or 0
    except RefuseError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m refuse", description="A GPU kernel fuser: NumPy code in, fused PTX out."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="command")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(run=run)
        return own

    command("demo", demo.run, "fuse a layer norm, check it against NumPy and show the speed-up")
    command("info", info, "list the versions and devices that refuse finds")
    add = command("explain", explain, "show how a function is fused, and why").add_argument
    add("function", metavar="FILE:FUNCTION", help="as in model.py:softmax or refuse.nn:softmax")
    add(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="an array such as 'f16[4096,1024]', with strides as in 'f32[8,4]:[1,8]', or a Python "
        "literal; NAME=ARGUMENT passes it by keyword",
    )
    add("--arch", help="such as sm_80 or cpu; by default the profiled device's, or else sm_90a")
    add("--force", action="append", default=[], metavar="TOPIC=VALUE", help="as in lanes=2")
    add("--show", choices=("ir", "llvm", "ptx"), help="print each kernel's code instead")
    add("--html", type=Path, metavar="PATH", help="also write a page with pictures")
    add("--profile", metavar="DEVICE", help="also run it on random data: sim, cpu, cuda or cuda:N")
    return parser


def info() -> None:
    rows = {"refuse": refuse.__version__, "Python": platform.python_version()}
    for package in PACKAGES:
        found = next(iter(metadata.distributions(name=package)), None)
        rows[package] = found.version if found else "not installed"
    rows["LLVM"] = ".".join(map(str, native.binding().llvm_version_info))
    rows["disk cache"] = str(disk.folder())
    cores = counted(backends.emitter("cpu").target.processors, "core")
    rows["cpu"] = f"{native.binding().get_host_cpu_name()}, {cores}"
    rows["sim"] = f"simulates {backends.emitter('sim').target.arch}"
    try:
        rows["driver"] = f"CUDA {driver.version()}"
        rows |= {f"cuda:{k}": _describe_gpu(k) for k in range(driver.count())}
    except RefuseError as error:
        rows["driver"] = str(error).splitlines()[0]
    for name, text in rows.items():
        print(f"{name:15}{text}")


def _describe_gpu(ordinal: int) -> str:
    try:
        gpu = driver.device(ordinal)
    except RefuseError as error:
        return str(error).splitlines()[0]
    target = backends.describe(gpu)
    return f"{gpu.name}, {target.arch}, {target.processors} SMs, {amount(target.bandwidth)}/s"


def explain(
    function: str,
    arguments: list[str],
    arch: str | None,
    force: list[str],
    show: str | None,
    html: Path | None,
    profile: str | None,
) -> None:
    if arch and profile:
        raise ArgumentError("--profile plans for its own device", hint="leave --arch out")
    pairs = [_argument(text) for text in arguments]
    args = [value for name, value in pairs if not name]
    kwargs = {name: value for name, value in pairs if name}
    fused = _jitted(_find(function), profile).force(**dict(map(_choice, force)))
    _check_call(fused, args, kwargs)
    plan = fused.plan(*args, arch=None if profile else arch or "sm_90a", **kwargs)
    print("\n\n".join(getattr(kernel, show) for kernel in plan.kernels) if show else plan.explain())
    if html:
        try:
            html.write_text(plan.to_html(), "utf-8")
        except OSError as error:
            raise ArgumentError(f"cannot write {html}: {error.strerror}") from None
    if profile:
        made = functools.partial(_made_up, most=MAX_ELEMENTS["sim" if profile == "sim" else "real"])
        keywords = {name: made(value) for name, value in kwargs.items()}
        print(f"\n{fused.profile(*map(made, args), **keywords)}")


def _find(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if os.path.isfile(where):
        sys.path.insert(0, os.path.dirname(os.path.abspath(where)))  # as when it is run
        names = runpy.run_path(where)
    elif re.fullmatch(r"\w+(\.\w+)*", where) and not where.endswith(".py"):
        try:
            names = vars(importlib.import_module(where))
        except ModuleNotFoundError as error:
            raise ArgumentError(f"cannot import {where}: {error}") from None
    else:
        problem = f"there is no file {where!r}" if where else f"{reference!r} names no function"
        raise ArgumentError(problem, hint="write FILE:FUNCTION, as in model.py:softmax")
    if not callable(names.get(name)):
        raise ArgumentError(f"{where} has no function {name!r}")
    return names[name]


def _jitted(function: Any, device: str | None) -> Jitted:
    """One that is jitted already keeps its options, apart from the device."""
    if not isinstance(function, Jitted):
        return refuse.jit(function, device)
    devices.check_name(device)
    return Jitted(function._fn, device, forced=function._forced, tf32=function._tf32)


def _check_call(fused: Jitted, args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(inspect.unwrap(fused))
    except (TypeError, ValueError):  # some of NumPy's own functions have none
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise ArgumentError(str(error), hint=f"the function takes ({takes})") from None


def _argument(text: str) -> tuple[str, Any]:
    """Its keyword, if it has one, and its value."""
    name, _, value = text.partition("=") if re.match(r"\w+=", text) else ("", "", text)
    array = _ARRAY.fullmatch(value)
    try:
        if not array:
            return name, ast.literal_eval(value)
        shape, strides = (x and ast.literal_eval(f"[{x}]") for x in array.group(2, 3))
        return name, Spec(shape or (), _DTYPES[array[1]], strides or None)
    except RefuseError:
        raise
    except (KeyError, SyntaxError, TypeError, ValueError):
        message = f"{value!r} is neither an array nor a Python literal"
        hint = f"write 'f16[4096,1024]', with one of {', '.join(SHORT_NAMES.values())}"
        raise ArgumentError(message, hint=hint) from None


def _choice(text: str) -> tuple[str, Any]:
    topic, equals, value = text.partition("=")
    if not equals:
        raise ArgumentError(f"--force takes TOPIC=VALUE, not {text!r}", hint="as in lanes=2")
    spelled = {"yes": True, "no": False, "True": True, "False": False}
    return topic, int(value) if value.isdecimal() else spelled.get(value, value)


def _made_up(value: Any, most: int) -> Any:
    """For a Spec, an array of random numbers: floats in [0, 1), and integers that are 0 or 1."""
    if not isinstance(value, Spec):
        return value
    reaches = [step * max(n - 1, 0) for n, step in zip(value.shape, value.strides, strict=True)]
    count = 1 + sum(map(abs, reaches))
    if max(count, np.prod(value.shape, dtype=float)) > most:
        raise ArgumentError(
            f"{list(value.shape)} spans more than the {most:,} elements that can be profiled there",
            hint="use smaller shapes",
        )
    numbers = np.random.default_rng(0).random(min(count, 2**20), np.float32)
    numbers = numbers if is_float(value.dtype) else numbers.round()
    flat = np.resize(numbers.astype(value.dtype), count)
    start = -sum(reach for reach in reaches if reach < 0)
    return as_strided(flat[start:], value.shape, [n * flat.itemsize for n in value.strides])
