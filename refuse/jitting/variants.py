"""Planning for sizes that vary: one variant for a call, or all of them for a range."""

import os
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from refuse import ir, sizes as sz
from refuse.compile import Schedule
from refuse.errors import RefuseError, ShapeError, is_ours
from refuse.runtime.executable import Executable
from refuse.sizes.bounds import Impossible
from refuse.sizes.region import Guard, Region, TooManyGuards, within_region
from refuse.sizes.template import Template

T = TypeVar("T")

MAX_VARIANTS = 512  # of an exported function

Load = Callable[[Executable, Callable[[Any], Any]], Any]
"""What a front end makes of an executable. The function gives it a `Ref` for any other size."""

Translate = Callable[[list[int], Region | None], tuple[ir.Graph, Load]]
"""A front end's graph, for the numbers of a `Geometry`. Given a region, some of them vary."""


class Variant(NamedTuple):
    """A plan for all the sizes of a region."""

    region: Region
    plan: Schedule

    def graph_at(self, values: Sequence[int]) -> ir.Graph:
        """With the numbers of one call, whose `values` start with the Dims."""
        return self._fixed(self.plan.graph, values)

    def at(self, values: Sequence[int]) -> Schedule:
        """The plan as one call runs it, for a report."""
        dims = zip(self.region.dims, values, strict=False)
        sizes = ", ".join(f"{dim.name} = {n:,}" for dim, n in dims)
        serves = f"The figures are for {sizes}, and any other size is fixed. {_serves(self.region)}"
        return replace(self._fixed(self.plan, values), serves=serves)

    def _fixed(self, thing: T, values: Sequence[int]) -> T:
        number = partial(self.region.value, dims=values[: len(self.region.dims)])
        chains = [*self.plan.graph.nodes, *reversed(self.plan.segmentation.segments)]
        return sz.replaced(thing, number, first=chains)


def _serves(region: Region) -> str:
    if region.needed:
        size, origin = region.needed[0]
        return f"Each size is planned anew, as the number {size.text} is needed at {origin}."
    if not region.guards:
        return "The same plan serves the whole range."
    return f"The same plan serves wherever {', '.join(map(str, region.tightest_guards()))}."


def plan_variant(
    template: Template,
    assumed: Sequence[Guard],
    example: Sequence[int] | None,
    translate: Translate,
    plan: Callable[[ir.Graph], Schedule],
) -> tuple[Region, tuple[Variant, Load] | Exception]:
    def work(region: Region) -> tuple[Variant, Load]:
        graph, load = translate(template.numbers(region.sizes), region)
        return Variant(region, plan(graph)), load

    return within_region(template.dims, assumed, example, work)


def largest_variant(
    template: Template, translate: Translate, plan: Callable[[ir.Graph], Schedule]
) -> Schedule:
    largest = [dim.max - dim.max % dim.multiple_of for dim in template.dims]
    region, outcome = plan_variant(template, [], largest, translate, plan)
    region.is_closed = True
    if isinstance(outcome, Exception):
        raise outcome
    return outcome[0].at(largest)


def all_variants(
    template: Template, translate: Translate, plan: Callable[[ir.Graph], Schedule]
) -> Iterator[tuple[Region, tuple[Variant, Load] | Exception, int]]:
    """A variant or an error for each region, and how many regions are known to wait.

    After each plan, the other side of each new guard is planned too. So every size reaches one.
    """
    waiting: deque[list[Guard]] = deque([[]])
    done = 0
    while waiting:
        assumed = waiting.popleft()
        try:
            region, outcome = plan_variant(template, assumed, None, translate, plan)
        except Impossible:
            continue
        has_failed = isinstance(outcome, Exception)
        if region.has_refused or (region.needed and not has_failed):
            raise region.refusal()
        guards = region.guards
        for k in range(len(assumed), len(guards)):
            waiting.append([*guards[:k], guards[k]._replace(outcome=not guards[k].outcome)])
        done += 1
        if done + len(waiting) > MAX_VARIANTS or isinstance(outcome, TooManyGuards):
            raise _too_many(template, guards)
        if isinstance(outcome, Impossible):
            continue
        if isinstance(outcome, Exception) and is_a_bug(outcome):
            raise outcome
        yield region, outcome, len(waiting)


def is_a_bug(error: Exception) -> bool:
    """Any other error is what the function does at these sizes."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return is_ours(frame) and not isinstance(error, RefuseError | ZeroDivisionError)


def in_a_line(error: Exception) -> str:
    if not isinstance(error, RefuseError):
        return f"{type(error).__name__}: {error}"
    if error.where is None:
        return error.message
    return f"{error.message}, at {os.path.basename(error.where.file)}:{error.where.line}"


def _too_many(template: Template, guards: Sequence[Guard]) -> ShapeError:
    ranges = "; ".join(f"{dim.name} is {dim.range}" for dim in template.dims)
    return ShapeError(
        f"these sizes need more than {MAX_VARIANTS} variants: {ranges}",
        hint="raise a min, lower a max, give a Dim multiple_of=8, use one Dim for axes that are "
        "always equal, or fix a size",
        where=next((guard.origin for guard in reversed(guards) if guard.origin), None),
    )
