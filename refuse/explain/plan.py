"""`Plan`: what a call would launch, and why."""

from __future__ import annotations

from functools import cached_property

from refuse import emit_ptx
from refuse.errors import UnsupportedError
from refuse.explain import text
from refuse.kernel import Target
from refuse.sched import Schedule
from refuse.sched.context import Step
from refuse.stages import footprint


class PlannedKernel:
    """One launch: `grid` blocks of `block` threads, laid out by `scheduler`."""

    def __init__(self, step: Step, target: Target) -> None:
        self._step, self._target = step, target
        self.name, self.scheduler = step.kernel.name, step.scheduler
        self.grid, self.block = (step.kernel.grid, 1, 1), (step.kernel.block, 1, 1)

    @cached_property
    def ptx(self) -> str:
        if not self._target.is_gpu:
            raise UnsupportedError(
                "this plan is for the CPU, and has no PTX", hint='pass arch="sm_90a" to plan()'
            )
        return emit_ptx.to_ptx(self._step.kernel, self._target)

    def __repr__(self) -> str:
        return f"<kernel {self.name}: {self.scheduler}, {self.grid[0]} blocks of {self.block[0]}>"


class Plan:
    """The `kernels` of one call, in order."""

    def __init__(self, name: str, schedule: Schedule) -> None:
        self._name, self._schedule = name, schedule
        self.kernels = [PlannedKernel(step, schedule.target) for step in schedule.steps]
        self.bytes_moved = sum(step.bytes_moved for step in schedule.steps)

    @cached_property
    def min_bytes(self) -> int:
        """Each input that is used, and each output, once."""
        schedule = self._schedule
        read = {read.node for stage in schedule.storage.stages.values() for read in stage.reads}
        homes = schedule.storage.homes
        inputs = (
            min(footprint(node), homes[node].buffer.nbytes)
            for node in schedule.graph.inputs
            if node in read
        )
        return sum(inputs) + sum(output.node.nbytes for output in schedule.graph.outputs)

    def explain(self) -> str:
        """Every decision, with its reason."""
        return text.report(self._name, self._schedule, self.min_bytes)

    def __repr__(self) -> str:
        return f"<plan of {self._name}: {', '.join(kernel.name for kernel in self.kernels) or 'no kernels'}>"
