"""Runs the examples in README.md and docs/, and rewrites the outputs and pictures that they show.

    python -m tools.docs [--check] [PAGE ...]

A page's `python` blocks run in order, and share their names. A `text` block straight after one
holds what it prints. A `console` block that starts `$ python -m refuse` runs too. A comment on the
line before a block changes that:

    <!-- needs a GPU -->                it runs only where there is one
    <!-- needs WebGPU -->               likewise, for an adapter
    <!-- varies -->                     it runs, and the output shown is only a sample
    <!-- not run -->                    it is a sketch
    <!-- from refuse/ir.py: Slice -->   it is a copy of that definition

Readers do not see `<!-- python: ... -->`, whose code draws a picture, asserts what the prose says
or prints the `text` block after it. Links are checked too: [`name`](file.py) must be defined there.
"""

import argparse
import ast
import contextlib
import difflib
import io
import linecache
import multiprocessing
import os
import re
import shlex
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

import refuse
from refuse.cli.commands import main
from refuse.explain import graph, threads
from refuse.explain.markup import Markup, style, svg, tag

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = ("torch", "jax", "cupy", "transformers")
COMMAND = "$ python -m refuse "
UNAVAILABLE = "left alone:"

_BLOCK = re.compile(
    r"(?:^<!-- python:(?P<hidden>.*?)-->\n"
    r"|^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```\n)"
    r"(?:\n*```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
_LINK = re.compile(r"\[([^][]*)\]\(([^()#:\s]+)(?:#[^()]*)?\)")


def refreshed(page: Path) -> dict[Path, str]:
    """What the page and its pictures should hold. It starts from an empty disk cache."""
    run = _Run(page)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["REFUSE_CACHE_DIR"] = os.path.join(scratch, "cache")
        os.symlink(ROOT / "examples", "examples")
        text = _BLOCK.sub(run.block, page.read_text("utf-8"))
    return {page: text, **run.pictures}


def broken_links(page: Path) -> Iterator[str]:
    for text, address in _LINK.findall(_BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / address
        if not target.exists():
            yield f"{page.name} links to {address}, which does not exist"
        elif target.suffix == ".py" and re.fullmatch(r"`[\w.]+(?<!\.py)`", text):
            try:
                _definition(target, text.strip("`"))
            except LookupError as error:
                yield f"{page.name}: {error}"


def linked_lines(page: Path, heading: str) -> int:
    """The length of the files and definitions that a section of a page links to."""
    section = page.read_text("utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    total = 0
    for text, address in _LINK.findall(section):
        name, file = text.strip("`"), page.parent / address
        if file.suffix == ".py":
            source = file.read_text("utf-8") if name.endswith(".py") else _definition(file, name)
            total += source.count("\n")
    return total


class _Run:
    def __init__(self, page: Path) -> None:
        self.page, self.pictures = page, {}
        self.names = {"__name__": "example", "draw_graph": self.graph, "draw_threads": self.threads}
        if page.name != "README.md":  # docs/index.md says that these go without saying
            self.names |= {"re": re, "np": np, "refuse": refuse}
            self.names |= {"nn": refuse.nn, "Dim": refuse.Dim, "Spec": refuse.Spec}

    def block(self, found: re.Match[str]) -> str:
        note, language, code = found["note"] or "", found["language"], found["code"]
        if source := re.fullmatch(r"from (\S+): (\S+)", note):
            return _replaced(found, "code", _definition(ROOT / source[1], source[2]))
        device = {"needs a GPU": "cuda", "needs WebGPU": "webgpu"}.get(note)
        if note == "not run" or (device and not _has(device)):
            return found[0]
        if found["hidden"] or language == "python":
            printed = self.execute(code or textwrap.dedent(found["hidden"]).strip(), found)
            if found["output"] is not None and not note:
                return _replaced(found, "output", printed)
        elif language == "console" and code.startswith(COMMAND):
            session = "".join(map(_command, re.findall(r"^\$ (?:.*\\\n)*.*\n", code, re.MULTILINE)))
            return found[0] if note else _replaced(found, "code", session)
        return found[0]

    def execute(self, code: str, found: re.Match[str]) -> str:
        """Each block is a file of its own, so its line numbers do not move with the prose."""
        line = found.string.count("\n", 0, found.start()) + 1
        file = f"{self.page.name}, block at line {line}/example.py"
        linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, file, "exec"), self.names)
        return _tidy(re.sub(r"[\w.-]+, block at line \d+/", "", printed.getvalue()))

    def graph(self, name: str, plan: refuse.Plan) -> None:
        self.save(name, [([], graph.draw(plan._report))])

    def threads(self, name: str, *plans: refuse.Plan, about: str = "") -> None:
        """For each plan, the first picture of its first kernel that has `about` in its title."""
        figures = []
        for plan in plans:
            drawn = threads.pictures(plan._report.launches[0])
            title, caption, picture = next(each for each in drawn if about in each.title)
            figures.append(([f"{plan._report.name}: h{title[1:]}", caption], picture))
        self.save(name, figures)

    def save(self, name: str, figures: list[tuple[list[str], Markup]]) -> None:
        """Stack figures in a file that brings its own colours, to be read on any background."""
        parts, width, y = [], 0, 14
        for lines, picture in figures:
            for line, kind in zip(lines, ("title", "soft"), strict=False):
                parts.append(tag(f"text.{kind}", line, x=14, y=y + 12))
                width, y = max(width, 7 * len(line)), y + 21
            across, down = map(int, re.search(r'viewBox="0 0 (\d+) (\d+)"', picture).groups())
            parts.append(tag("g", picture, transform=f"translate(14 {y})"))
            width, y = max(width, across), y + down + 14
        paper = tag("rect.paper", width="100%", height="100%", rx=10)
        whole = svg(width + 28, y, name, style("picture.css"), paper, parts)
        whole = whole.replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1)
        self.pictures[ROOT / "docs" / "pictures" / f"{name}.svg"] = f"{whole}\n"


def _command(line: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        main(shlex.split(line.removeprefix(COMMAND).replace("\\\n", " ")))
    return line + _tidy(printed.getvalue())


def _definition(file: Path, name: str) -> str:
    """The source of a function, a class, a method or a constant."""
    text = file.read_text("utf-8")
    node = ast.parse(text)
    for part in name.split("."):
        node = next((child for child in node.body if _name_of(child) == part), None)
        if node is None:
            raise LookupError(f"{file.name} no longer defines {name}")
    return textwrap.dedent("".join(text.splitlines(True)[node.lineno - 1 : node.end_lineno]))


def _name_of(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return getattr(statement, "name", None)


def _has(device: str) -> bool:
    try:
        refuse.to_device(np.zeros(1), device)
    except refuse.RefuseError:
        return False
    return True


def _tidy(output: str) -> str:
    return "".join(f"{line.expandtabs(4).rstrip()}\n" for line in output.rstrip().splitlines())


def _replaced(found: re.Match[str], group: str, text: str) -> str:
    whole = found.string
    return whole[found.start() : found.start(group)] + text + whole[found.end(group) : found.end()]


def update(page: Path, check: bool) -> bool:
    """Rewrite what is out of date, or with `check` print it. Returns whether all is well."""
    try:
        files = refreshed(page)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        print(f"{UNAVAILABLE} {page.name} needs {error.name}")
        files = {}
    faults = []
    for path, text in files.items():
        old = path.read_text("utf-8") if path.exists() else ""
        if old != text and check:
            faults.append(f"{path.name} is out of date; `make docs` rewrites it")
            changes = difflib.unified_diff(old.splitlines(), text.splitlines(), lineterm="")
            faults += [line[:200] for line in changes]
        elif old != text:
            path.write_text(text, "utf-8")
            print(f"rewrote {os.path.relpath(path)}")
    faults += broken_links(page)
    print("".join(f"{fault}\n" for fault in faults), end="")
    return not faults


def update_apart(page: Path, check: bool) -> tuple[bool, str]:
    """`update` and what it prints, in a new process: no page sees another's caches or devices."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["refuse.__main__", "llvmlite.binding"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_reported, page, check).result()


def _reported(page: Path, check: bool) -> tuple[bool, str]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            return update(page, check), printed.getvalue()
        except Exception:
            return False, f"{page.name} failed\n{traceback.format_exc()}"


def update_all(pages: list[Path], check: bool) -> bool:
    all_well = True
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for is_well, report in pool.map(lambda page: update_apart(page, check), pages):
            print(report, end="")
            all_well &= is_well
    return all_well


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.docs", description=__doc__.split("\n")[0])
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if stale")
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    options = parser.parse_args()
    sys.exit(not update_all([page.resolve() for page in options.pages], options.check))
