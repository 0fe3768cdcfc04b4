"""Arrays and generators that a function reaches through attributes, treated as its arguments.

While it is traced, a tracer stands in the place of each. If that fails, the ones that are to blame
stay constants, and it is traced again. Each call then reads the others from where they lie.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from refuse import ir
from refuse.errors import RefuseError
from refuse.frontends.numpy.frozen import LENDING
from refuse.frontends.numpy.frozen.reach import Reach
from refuse.frontends.numpy.held.loan import Loan, LostWriteError, Role, TraceAgainError
from refuse.frontends.numpy.held.places import Held, Places
from refuse.frontends.numpy.held.reader import Reader
from refuse.frontends.numpy.positions import as_matrices
from refuse.index import dense_strides
from refuse.jitting.variants import in_a_line
from refuse.runtime.arrays.host import is_read_only

__all__ = ["Loan", "Places", "Reader", "first_loan", "settle", "survey"]

T = TypeVar("T")


def survey(reach: Callable[[], Reach]) -> Places:
    places = Places(reach())
    if not (places.held or places.has_tracers):
        return places
    with LENDING:  # as it may have seen a part of another thread's loan
        return Places(reach())


def first_loan(places: Places, arguments: Collection[Any], device: str | None) -> Loan:
    """All that kernels on `device` can read is lent. With no device, the first GPU met is it."""
    gpus = (held.device for held in places.held if held.device not in (None, "cpu"))
    usable = None, "cpu", device or next(gpus, None)
    given = {*map(id, arguments)}

    def role(held: Held) -> Role:
        if id(held.value) in given:
            return "tied"
        if held.device is None:
            return "passed"
        return "pinned" if _is_mask(held.value) else "idle"

    return Loan(places, {held: role(held) for held in places.held if held.device in usable})


def _is_mask(array: Any) -> bool:
    """Whether it cannot change, and as a constant would be a formula of the position."""
    if not is_read_only(array) or array.ndim < 2 or not array.size:
        return False

    def store(part: np.ndarray, shape: ir.Shape) -> ir.Node:
        return ir.Input(shape, part.dtype, dense_strides(shape))

    matrix = array[(0,) * (array.ndim - 2)]
    return not isinstance(as_matrices(matrix, matrix.shape, store), ir.Input | None)


def settle(loan: Loan, attempt: Callable[[Loan], T]) -> T:
    """The first attempt that succeeds, with fewer arrays lent each time, and at last with none."""
    plain = loan.recast(loan.lent, None)
    failures: list[tuple[Exception, set[Held]]] = []
    unwary = None  # where to go on from, if it was wrong to be wary
    while loan.roles or failures or unwary:
        try:
            return attempt(loan)
        except (Warning, LostWriteError):
            raise
        except TraceAgainError as again:
            if not (unwary or again.is_certain):
                unwary = replace(loan, is_wary=False)
            loan = loan.recast(again.blamed, None)
        except Exception as error:
            blamed = loan.blame.of_failure(error) if loan.blame else set()
            if sum(_where(x) == _where(error) for x, _ in failures) > 1:  # so it is in each layer
                names = {held.attribute for held in blamed}
                blamed |= {held for held in loan.lent if held.attribute in names}
            failures.append((error, blamed))
            if blamed:
                loan = loan.recast(blamed, None)
            elif unwary:
                loan, unwary = unwary, None
            elif loan.of("pinned") and isinstance(error, TypeError):
                loan = loan.recast(loan.of("pinned"), "idle")
            else:
                break
    if not failures:
        return attempt(loan)
    try:
        if loan.roles != plain.roles:
            return attempt(plain)
    except Warning:
        raise
    except Exception:
        pass
    raise _telling(failures)


def _where(error: Exception) -> Any:
    return error.where if isinstance(error, RefuseError) else str(error)


def _telling(failures: list[tuple[Exception, set[Held]]]) -> Exception:
    """The first error at the last place that failed, with the reasons for what was constant."""
    last = _where(failures[-1][0])
    shown = next(error for error, _ in failures if _where(error) == last)
    for error, blamed in failures:
        if blamed and _where(error) != last:
            names = ", ".join(sorted(held.name for held in blamed)[:4])
            shown.add_note(f"  note: {names} stayed constant, because of this: {in_a_line(error)}")
    return shown
