"""The command line: `python -m refuse <command>`."""

import argparse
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

import refuse
from refuse import driver, emit_wgsl
from refuse.api import Jitted
from refuse.cli import demo
from refuse.cli.arguments import choice, made_up, parse
from refuse.errors import ArgumentError, RefuseError
from refuse.explain.words import amount
from refuse.jitting import backends
from refuse.llvm import native
from refuse.phrases import counted
from refuse.runtime import devices, disk

MAX_ELEMENTS, MAX_SIMULATED = 2**31, 2**24  # of an array that is made up for a profile
PACKAGES = ("numpy", "llvmlite", "ml_dtypes", "cuda-bindings", "wgpu", "torch")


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

    own = command("demo", demo.run, "fuse a layer norm, check it and show the speed-up over NumPy")
    own.add_argument("--device", help="cuda, webgpu or cpu; by default the best that is found")
    command("info", info, "list the versions and devices that refuse finds")

    def on_a_function(name: str, run: Any, summary: str) -> Any:
        add = command(name, run, summary).add_argument
        add("function", metavar="FILE:FUNCTION", help="as in model.py:softmax or refuse.nn:softmax")
        add(
            "arguments",
            nargs="*",
            metavar="ARGUMENT",
            help="an array such as 'f16[rows,1024]', with strides as in 'f32[8,4]:[1,8]', or a "
            "Python literal; NAME=ARGUMENT passes it by keyword",
        )
        ranges = "the range of a size that varies: MAX, MIN:MAX or MIN:MAX:MULTIPLE"
        add("--dim", action="append", default=[], metavar="NAME=RANGE", help=ranges)
        add("--force", action="append", default=[], metavar="TOPIC=VALUE", help="as in lanes=2")
        return add

    add = on_a_function("export", export, "compile a function into a file for refuse.load")
    add("--arch", default="sm_90a", help="such as sm_80, cpu or webgpu; by default sm_90a")
    add("-o", "--output", type=Path, metavar="PATH", required=True, help="the file to write")

    add = on_a_function("explain", explain, "show how a function is fused, and why")
    add("--arch", help="such as sm_80, cpu or webgpu; by default the profiled one, or sm_90a")
    add("--show", choices=("ir", "llvm", "ptx", "wgsl"), help="print each kernel's code instead")
    add("--html", type=Path, metavar="PATH", help="also write a page with pictures")
    add("--profile", metavar="DEVICE", help="also run it on random data, as on sim, cuda or webgpu")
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
    rows["webgpu"] = _describe_webgpu()
    for name, text in rows.items():
        print(f"{name:15}{text}")


def _describe_gpu(ordinal: int) -> str:
    try:
        gpu = driver.device(ordinal)
    except RefuseError as error:
        return str(error).splitlines()[0]
    target = backends.describe(gpu)
    return f"{gpu.name}, {target.arch}, {target.processors} SMs, {amount(target.bandwidth)}/s"


def _describe_webgpu() -> str:
    try:
        emitter = emit_wgsl.default_emitter()
    except RefuseError as error:
        return f"{error.message}; {error.hint}"
    device, target = emitter.device_memory, emitter.target
    limits = f"{target.max_block:,} threads, {amount(target.shared_bytes)} shared"
    return f"{device.name}; {limits}, {target.max_buffers:,} buffers of {amount(device.max_bytes)}"


def explain(
    function: str,
    arguments: list[str],
    dim: list[str],
    arch: str | None,
    force: list[str],
    show: str | None,
    html: Path | None,
    profile: str | None,
) -> None:
    if arch and profile:
        raise ArgumentError("--profile plans for its own device", hint="leave --arch out")
    if dim and profile:
        raise ArgumentError("--profile needs numbers for all sizes", hint="leave --dim out")
    args, kwargs = parse(arguments, dim)
    fused = _jitted(_find(function), profile).force(**dict(map(choice, force)))
    _check_call(fused, args, kwargs)
    usual = "webgpu" if show == "wgsl" else "sm_90a"
    plan = fused.plan(*args, arch=None if profile else arch or usual, **kwargs)
    print("\n\n".join(getattr(kernel, show) for kernel in plan.kernels) if show else plan.explain())
    if html:
        try:
            html.write_text(plan.to_html(), "utf-8")
        except OSError as error:
            raise ArgumentError(f"cannot write {html}: {error.strerror}") from None
    if profile:
        made = functools.partial(made_up, most=MAX_SIMULATED if profile == "sim" else MAX_ELEMENTS)
        keywords = {name: made(value) for name, value in kwargs.items()}
        print(f"\n{fused.profile(*map(made, args), **keywords)}")


def export(
    function: str, arguments: list[str], dim: list[str], force: list[str], arch: str, output: Path
) -> None:
    args, kwargs = parse(arguments, dim)
    fused = _jitted(_find(function), None).force(**dict(map(choice, force)))
    _check_call(fused, args, kwargs)
    fused.export(output, *args, arch=arch, **kwargs)
    print(f"wrote {output}: {amount(output.stat().st_size)}, for {arch}")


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
    tf32, keep = function._tf32, function._keep_bfloat16
    return Jitted(function._fn, device, forced=function._forced, tf32=tf32, keep_bfloat16=keep)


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
