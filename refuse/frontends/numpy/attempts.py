"""Tracing a call until it is settled which of its objects' arrays it takes as arguments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from refuse.errors import UnsupportedError
from refuse.frontends.numpy import held
from refuse.frontends.numpy.calls import Invocation, Traced
from refuse.frontends.numpy.frozen import Watch
from refuse.runtime.arguments import FLOATS
from refuse.sizes.region import Region

T = TypeVar("T")

TraceFunction = Callable[[list[int], Region | None], tuple[Traced, Any]]
"""For the numbers of a geometry: a trace, and a `Snapshot` if it is watched."""


@dataclass
class Attempts:
    call: Invocation
    watch: Watch
    is_watched: bool  # nothing is said of the state of a trace that will never run

    def with_arguments(
        self,
        device: str | None,
        may_move: bool,
        work: Callable[[Invocation, str | None, TraceFunction], T],
    ) -> T:
        """`work`, for the call with the attributes that a first trace shows it to use.

        If it `may_move`, it runs on the GPU where those are.
        """
        values = [x for _, x in self.call.leaves]

        def attempt(loan: held.Loan) -> T:
            if not loan.roles:
                return work(replace(self.call, loan=loan), device, partial(self._trace, loan))
            first = self._trace(loan, [], None)
            used = first[0].used
            loan = loan.recast(used, "passed")
            gpu = next((x.device for x in used if x.device != "cpu"), None)
            trace = partial(self._again, loan, first)
            return work(replace(self.call, loan=loan), gpu or device, trace)

        loan = held.first_loan(self._survey(), values, None if may_move else device)
        return held.settle(loan, attempt)

    def with_constants(self, work: Callable[[TraceFunction], T]) -> T:
        """`work`, with attributes as plain constants, or as traced ones if it needs that."""
        places = self._survey()
        stored = held.Loan(places, {x: "stored" for x in places.held if x.device})
        try:
            return work(partial(self._trace, held.Loan(places, {})))
        except Exception as error:
            if isinstance(error, Warning | OSError) or not stored.roles:
                raise

        def trace(numbers: list[int], region: Region | None) -> tuple[Traced, Any]:
            return held.settle(replace(stored), lambda loan: self._trace(loan, numbers, region))

        return work(trace)

    def _survey(self) -> held.Places:
        call = self.call
        roots = call.roots(call.arguments())
        name_of = {id(x): name for name, x in call.leaves[::-1]}
        names = [call.name, *(name_of.get(id(root), "self") for root in roots[1:])]
        return held.survey(partial(self.watch.reach, names, roots))

    def _again(
        self, loan: held.Loan, first: tuple[Traced, Any], numbers: list[int], region: Region | None
    ) -> tuple[Traced, Any]:
        """The `first` trace serves, unless sizes are to vary."""
        if region is None:
            return first
        traced, state = self._trace(loan, numbers, region)
        if traced.used:
            raise UnsupportedError(f"it uses {traced.used[0].name} only for some sizes")
        return traced, state

    def _trace(
        self, loan: held.Loan, numbers: list[int], region: Region | None
    ) -> tuple[Traced, Any]:
        call, reach = replace(self.call, loan=loan), loan.places.reach
        if region and region.dims:
            self.watch.allow_sizes(reach)
        with loan.places.lock:
            if not self.is_watched:
                return call.trace(numbers, region), None
            found = self.watch.trace(
                partial(call.trace, numbers, region),
                reach,
                followed={id(x.value) for x in loan.roles},
                has_floats=any(type(x) in FLOATS for _, x in call.leaves),
            )
        self.watch.tell_of_dropped(loan.dropped)
        self.watch.tell_of_copies(reach, call.copied_classes())
        return found
