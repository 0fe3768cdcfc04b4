"""Finding which attributes a call takes as arguments, from those that earlier traces have read."""

from collections.abc import Iterator

from refuse.frontends.numpy.calls import Invocation
from refuse.frontends.numpy.frozen import LENDING
from refuse.frontends.numpy.held import Reader
from refuse.jitting.plans import MAX_PLANS
from refuse.runtime.arguments import Arguments
from refuse.runtime.lru import LRUCache

MOST_READERS = 64  # of a function; a call that needs an older one is traced again


class Readers:
    """Those of one function."""

    def __init__(self) -> None:
        self.known: list[Reader] = []  # the newest first
        self.last: LRUCache[Reader] = LRUCache(MAX_PLANS)  # by the key of the arguments alone

    def readings(self, call: Invocation) -> Iterator[tuple[Reader | None, Arguments]]:
        """The arguments alone, and then with the attributes that each earlier trace has read."""
        yield None, call.arguments()
        for reader in self.known:
            given = call.arguments()
            with LENDING:
                is_read = reader.extend(given, call.roots(given))
            if is_read:
                yield reader, given

    def of_loan(self, call: Invocation) -> tuple[Reader | None, Arguments]:
        """The arguments, with the attributes that the call's loan passes."""
        given = call.arguments()
        if not (call.loan and (call.loan.roles or self.known)):
            return None, given
        new = Reader(call.loan, given)
        reader = next((x for x in self.known if x.reads_as(new)), new)  # to share its plans
        reader.add(given, call.loan)
        return reader, given

    def note(self, call: Invocation, reader: Reader | None) -> None:
        """It has served this call, so it is the first to be tried for the next."""
        if reader:
            self.known = [reader, *(x for x in self.known if x is not reader)][:MOST_READERS]
            self.last.put(tuple(call.arguments().key), reader)
