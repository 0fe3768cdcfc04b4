"""`Plan`: what a call would launch, and why."""

from refuse.compile import Schedule
from refuse.concurrency import cached_property
from refuse.emit_ptx import to_ptx
from refuse.emit_wgsl import WEBGPU, to_wgsl
from refuse.errors import UnsupportedError
from refuse.explain import page, text
from refuse.explain.model import Report, llvm_listing
from refuse.kernel import Target
from refuse.kernel.text import as_text
from refuse.sched.view import ScheduledKernel


class PlannedKernel:
    """One launch: `grid` blocks of `block` threads, laid out by `scheduler`."""

    def __init__(self, scheduled: ScheduledKernel, target: Target) -> None:
        self._scheduled, self._target = scheduled, target
        self.name, self.scheduler = scheduled.kernel.name, scheduled.scheduler
        self.grid, self.block = (scheduled.kernel.grid, 1, 1), (scheduled.kernel.block, 1, 1)
        self.shared_bytes, self.decisions = scheduled.kernel.shared_bytes, scheduled.decisions

    @cached_property
    def ir(self) -> str:
        """The program that each thread runs, printed as something close to Python."""
        return as_text(self._scheduled.as_compiled)

    @cached_property
    def llvm(self) -> str:
        if self._target.arch == WEBGPU.arch:
            raise self._lacks("LLVM IR", "sm_90a")
        return llvm_listing(self._scheduled.as_compiled, self._target)

    @cached_property
    def ptx(self) -> str:
        if not self._target.has.compute_capability:
            raise self._lacks("PTX", "sm_90a")
        return to_ptx(self._scheduled.as_compiled, self._target)

    @cached_property
    def wgsl(self) -> str:
        if self._target.arch != WEBGPU.arch:
            raise self._lacks("WGSL", WEBGPU.arch)
        return to_wgsl(self._scheduled.as_compiled, self._target)

    def _lacks(self, language: str, arch: str) -> UnsupportedError:
        device = "the CPU" if self._target.has.serial else self._target.arch
        message = f"this plan is for {device}, and has no {language}"
        return UnsupportedError(message, hint=f'pass arch="{arch}" to plan()')

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self.scheduler}, {self.grid[0]} blocks of {self.block[0]}>"


class Plan:
    """The `kernels` of one call, in order."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        self._name, self._schedule = name, schedule
        self._report = Report(name, schedule)
        self.kernels = [PlannedKernel(scheduled, schedule.target) for scheduled in schedule.kernels]
        self.bytes_moved = self._report.bytes_moved

    @property
    def min_bytes(self) -> int:
        """What is used of each input, and each output, once."""
        return self._report.min_bytes

    def explain(self) -> str:
        """Every decision, with its reason."""
        return text.as_report(self._report)

    def to_html(self) -> str:
        """One self-contained page: the graph, and each kernel's decisions, threads and code."""
        return page.document(self._report)

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def __repr__(self) -> str:
        names = ", ".join(kernel.name for kernel in self.kernels)
        return f"<plan of {self._name}: {names or 'no kernels'}>"
