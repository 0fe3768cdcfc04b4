"""One block's rings, barriers and products under way, and the ways in which they can go wrong."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from refuse.errors import SimulationError
from refuse.kernel import tensor
from refuse.kernel.statements import Registers
from refuse.kernel.tensor import Ring, SharedMatrix
from refuse.simulator.memory import Array

Stage = tuple[Ring, int]  # counted from the ring's first fill


class _Product(NamedTuple):
    statement: tensor.Wgmma
    stages: list[Stage]  # that it reads


class Pipeline:
    def __init__(self) -> None:
        self.fills: deque[tuple[Ring, Callable[[], Array]]] = deque()  # in the producer's order
        self.filled: Counter[Ring] = Counter()
        self.acquired: Counter[Ring] = Counter()
        self.full: dict[Stage, Array] = {}
        # While it has the token, a warpgroup's releases: the others cannot have made theirs yet.
        self.held_back: list[Stage] | None = None
        self.under_way: deque[_Product] = deque()
        self.sums: dict[Registers, Array] = {}  # what those will leave

    def fill(self, ring: Ring, load: Callable[[], Array]) -> None:
        self.fills.append((ring, load))

    def synchronize(self, statement: tensor.Acquire | tensor.Release | tensor.Turn) -> None:
        match statement:
            case tensor.Acquire(ring):
                self.acquired[ring] += 1
                while self.filled[ring] < self.acquired[ring]:
                    self._run_producer()
            case tensor.Release(ring, age):
                self._release((ring, self.acquired[ring] - 1 - age))
            case tensor.Turn(take):
                if take != (self.held_back is None):
                    raise SimulationError("a deadlock: the token is not taken and passed in turn")
                self.held_back = [] if take else None

    def _run_producer(self) -> None:
        if not self.fills:
            raise SimulationError("a deadlock: consumers wait for a stage that is never filled")
        ring, load = self.fills.popleft()
        before = ring, self.filled[ring] - ring.stages
        if before in self.full or before in (self.held_back or ()):
            raise SimulationError("a deadlock: the producer waits for a stage that is not released")
        self.full[ring, self.filled[ring]] = data = load()
        self.filled[ring] += 1
        if data.nbytes != ring.stage_bytes:
            raise SimulationError("a deadlock: a stage's barrier expects other bytes than arrive")

    def _release(self, stage: Stage) -> None:
        if any(stage in product.stages for product in self.under_way):
            raise SimulationError("a race: a stage is released while a product still reads it")
        if self.full.pop(stage, None) is None:
            raise SimulationError("a stage is released that is not held")
        if self.held_back is not None:
            self.held_back.append(stage)

    def latest(self, ring: Ring) -> Array:
        if (data := self.full.get((ring, self.acquired[ring] - 1))) is None:
            raise SimulationError("a race: a product reads a stage that is not held")
        return data

    def start(self, product: tensor.Wgmma, values: Array, sums: Array) -> None:
        rings = [x.ring for x in (product.a, product.b) if isinstance(x, SharedMatrix)]
        self.under_way.append(_Product(product, [(x, self.acquired[x] - 1) for x in rings]))
        before = self.sums.get(product.sums, sums)
        self.sums[product.sums] = before + values if product.accumulates else values

    def await_products(
        self, pending: int, named: Sequence[Registers]
    ) -> Iterator[tuple[Registers, Array]]:
        while len(self.under_way) > pending:
            self.under_way.popleft()
        for sums in named:
            self.check_free(sums)
            yield sums, self.sums.pop(sums)

    def check_free(self, registers: Registers) -> None:
        if any(registers in (x.statement.sums, x.statement.a) for x in self.under_way):
            raise SimulationError("a race: registers are used while a product still needs them")

    def check_drained(self) -> None:
        if self.fills or self.full or self.under_way or self.held_back is not None:
            raise SimulationError("a block ends while its pipeline is still at work")
