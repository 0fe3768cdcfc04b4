"""`Plan`: what a call would launch, and why."""

from __future__ import annotations

from refuse.compile import Schedule
from refuse.concurrency import cached_property
from refuse.errors import UnsupportedError
from refuse.explain import listings, page, text
from refuse.explain.model import Review
from refuse.kernel import Target
from refuse.kernel.text import as_text
from refuse.sched.view import Step


class PlannedKernel:
    """One launch: `grid` blocks of `block` threads, laid out by `scheduler`."""

    def __init__(self, step: Step, target: Target) -> None:
        self._step, self._target = step, target
        self.name, self.scheduler = step.kernel.name, step.scheduler
        self.grid, self.block = (step.kernel.grid, 1, 1), (step.kernel.block, 1, 1)
        self.shared_bytes = step.kernel.shared_bytes

    @cached_property
    def ir(self) -> str:
        """The program that each thread runs, printed as something close to Python."""
        return as_text(self._step.kernel)

    @cached_property
    def llvm(self) -> str:
        return listings.llvm(self._step.kernel, self._target)

    @cached_property
    def ptx(self) -> str:
        if not self._target.is_gpu:
            raise UnsupportedError(
                "this plan is for the CPU, and has no PTX", hint='pass arch="sm_90a" to plan()'
            )
        return listings.ptx(self._step.kernel, self._target)

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self.scheduler}, {self.grid[0]} blocks of {self.block[0]}>"


class Plan:
    """The `kernels` of one call, in order."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        self._name, self._schedule = name, schedule
        self._review = Review(name, schedule)
        self.kernels = [PlannedKernel(step, schedule.target) for step in schedule.steps]
        self.bytes_moved = self._review.bytes_moved

    @property
    def min_bytes(self) -> int:
        """What is used of each input, and each output, once."""
        return self._review.min_bytes

    def explain(self) -> str:
        """Every decision, with its reason."""
        return text.report(self._review)

    def to_html(self) -> str:
        """One self-contained page: the graph, and each kernel's decisions, threads and code."""
        return page.document(self._review)

    def _repr_html_(self) -> str:
        return page.framed(self.to_html())

    def __repr__(self) -> str:
        names = ", ".join(kernel.name for kernel in self.kernels)
        return f"<plan of {self._name}: {names or 'no kernels'}>"
