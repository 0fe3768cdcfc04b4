"""A report as one page, which has no script and fetches nothing."""

import re
from collections.abc import Iterator

from refuse.emit_ptx import to_ptx
from refuse.emit_wgsl import WEBGPU, to_wgsl
from refuse.errors import Origin
from refuse.explain import graph, threads
from refuse.explain.markup import Content, Markup, colour, style, tag
from refuse.explain.model import NEXT_PART, KernelReport, Report, llvm_listing, source_line
from refuse.explain.text import MANY_KERNELS
from refuse.explain.words import amount, duration, listed, place
from refuse.kernel.text import as_text

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
MANY_OPS = 80  # a longer graph scrolls in a window of its own
MAX_LISTING = 3000  # lines
CONTEXT = 2  # lines of source around those that a kernel covers

GRAPH_KEY = (
    "Values flow down the rails. Squares are loads and stores, large dots are reductions and "
    "matmuls, and rings only change an index. A dashed rail is a trip through memory."
)
THREADS_KEY = (
    "Each line is a run of memory, and each cell one access. Its number is the thread and its "
    "colour the warp. A thread's later accesses are paler."
)
CODE_KEY = "Accesses to global memory are green. Where threads wait for each other is orange."

# What each listing highlights: global memory, and threads that wait for each other.
_MEMORY = re.compile(r"\b(ld|st)\.global|cp\.async\.(ca|cg|bulk\.tensor)|copy_async|\.box\(")
_BINDINGS = re.compile(r"\bbuffer\d+\[")
_WAITS = re.compile(r"[bB]arrier|\bbar\.|shfl|shuffle\(")


def document(report: Report) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("title", f"{report.name} · refuse"),
        style("picture.css"),
        style("page.css"),
    ]
    body = tag("body", _opening(report), map(_kernel, report.launches))
    return "<!doctype html>\n" + tag("html", tag("head", head), body, lang="en")


def framed(page: str) -> str:
    """For a notebook: in a frame, neither side's styles reach the other."""
    page = page.replace("<head>", "<head>" + tag("base", href="about:srcdoc"), 1)
    size = "width: 100%; height: 720px; border: 0; resize: vertical"
    return str(tag("iframe", srcdoc=page, sandbox="", style=size, title="A plan of refuse"))


def _opening(report: Report) -> Iterator[Content]:
    name = tag("h1", tag("code", report.name), tag("span.soft", f" on {report.target.arch}"))
    yield tag("header", name, tag("p.lead", report.headline))
    if report.schedule.serves:
        yield tag("p", report.schedule.serves)
    if len(report.launches) > 1:
        yield tag("div.scrolls", _summary(report))
    if report.launches:
        is_long = sum(len(launch.nodes) for launch in report.launches) > MANY_OPS
        yield tag("h2", "The graph"), tag("p.soft", GRAPH_KEY)
        yield tag("div.scrolls.long" if is_long else "div.scrolls", graph.draw(report), tabindex=0)


def _badge(launch: KernelReport) -> Markup:
    return tag(f"span.badge.{colour(launch.number - 1)}", str(launch.number))


def _link(launch: KernelReport, *content: Content) -> Markup:
    return tag("a", *content, href=f"#kernel-{launch.number}")


def _summary(report: Report) -> Markup:
    longest = max(runs * launch.seconds for launch, runs in report.kinds.items())
    titles = ("Kernel", "Scheduler", "Moves", "Roofline", "Runs", "Share of the time")
    rows = [tag("tr", (tag("th", title) for title in titles))]
    for launch, runs in report.kinds.items():
        share = f"width: {runs * launch.seconds / longest:.1%}"
        cells = (
            _link(launch, _badge(launch), tag("code", launch.name)),
            launch.scheduled.scheduler,
            amount(launch.scheduled.bytes_moved),
            duration(launch.seconds),
            str(runs),
            tag(f"div.bar.{colour(launch.number - 1)}", style=share),
        )
        rows.append(tag("tr", (tag("td", cell) for cell in cells)))
    return tag("table.summary", rows)


def _kernel(launch: KernelReport) -> Markup:
    title = tag("h2", _badge(launch), tag("code", launch.name))
    cuts = [tag("p.cut", f"{x.what} {x.why}") for x in launch.cuts]
    body: Content = _details(launch)
    if earlier := launch.report.repeats.get(launch):
        body = tag("p", "It is like ", _link(earlier, f"kernel {earlier.number}"), ".")
    section = f"section.{colour(launch.number - 1)}"
    return tag(section, title, cuts, body, id=f"kernel-{launch.number}")


def _details(launch: KernelReport) -> Iterator[Content]:
    yield tag("p", f"The {launch.scheduled.scheduler} scheduler launches {launch.shape}.")
    rows = [tag("tr", (tag("th", x) for x in ("Decision", "Choice", "Or", "Because")))]
    for k, part in enumerate(launch.parts):
        if k > 0:
            rows.append(tag("tr", tag("th", NEXT_PART, colspan=4)))
        for topic, value, reason, others in part:
            cells = topic, value, listed(others, "or"), reason
            rows.append(tag("tr", (tag("td", cell) for cell in cells)))
    yield tag("div.scrolls", tag("table.decisions", rows))
    yield tag("p", f"{launch.traffic} {launch.bound}")

    unfolded = {"open": ""} if len(launch.report.kinds) < MANY_KERNELS else {}
    if not launch.report.target.has.serial:
        figures = [
            tag("figure", tag("figcaption", tag("b", f"{title}. "), caption), tag("div.scrolls", x))
            for title, caption, x in threads.pictures(launch)
        ]
        title = tag("summary", "Which thread touches which element")
        yield tag("details", title, tag("p.soft", THREADS_KEY), figures, **unfolded)
    panes = [tag("div", tag("h3", name), tag("pre", x, tabindex=0)) for name, x in _code(launch)]
    title = tag("summary", "The code")
    yield tag("details", title, tag("p.soft", CODE_KEY), tag("div.panes", panes), **unfolded)


def _code(launch: KernelReport) -> Iterator[tuple[str, Content]]:
    kernel, target = launch.scheduled.as_compiled, launch.report.target
    yield "Source", _source(launch.origins)
    if launch.scheduled.library:
        return
    arrays = (re.escape(x.name) for x in kernel.buffers if x.name.isidentifier())
    accesses = re.compile("|".join([_MEMORY.pattern, *(rf"^ .*\b{name}\[" for name in arrays)]))
    yield "Kernel IR", _listing(as_text(kernel), accesses)
    if target.arch == WEBGPU.arch:
        yield "WGSL", _listing(to_wgsl(kernel, target), _BINDINGS)
        return
    yield "LLVM IR", _listing(llvm_listing(kernel, target), _MEMORY)
    if target.has.compute_capability:
        yield "PTX", _listing(to_ptx(kernel, target), _MEMORY)


def _source(origins: list[Origin]) -> Iterator[Content]:
    covered, last = set(origins), None
    for origin in sorted({near for each in origins for near in _around(each)}):
        if last != (origin.file, origin.line - 1):
            yield tag("span.soft", f"\n# {place(origin)}\n" if last else f"# {place(origin)}\n")
        yield tag("mark" if origin in covered else "span.soft", source_line(origin)), "\n"
        last = origin


def _around(origin: Origin) -> Iterator[Origin]:
    """The line, and a few on each side that belong to the same function."""
    yield origin
    for direction in (-1, 1):
        for distance in range(1, CONTEXT + 1):
            near = Origin(origin.file, origin.line + direction * distance)
            text = source_line(near)
            if text.startswith(" ") or (direction < 0 and text.startswith("def ")):
                yield near
            if not text.startswith(" "):
                break


def _listing(text: str, accesses: re.Pattern[str]) -> Iterator[Content]:
    lines = [line for line in text.expandtabs(2).splitlines() if not line.endswith("inline asm")]
    for line in lines[:MAX_LISTING]:
        if accesses.search(line):
            yield tag("mark.memory", line)
        elif _WAITS.search(line):
            yield tag("mark.waits", line)
        else:
            yield line
        yield "\n"
    if len(lines) > MAX_LISTING:
        yield tag("span.soft", f"and {len(lines) - MAX_LISTING:,} more lines")
