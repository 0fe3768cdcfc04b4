"""Runs a kernel's statements for all threads of some blocks at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from refuse.errors import SimulationError
from refuse.kernel import Buffer, Kernel, signals, statements as st
from refuse.kernel.tensor import TensorMap
from refuse.simulator import arithmetic
from refuse.simulator.memory import WARP, Array, Counts, Memory, SharedMemory, poison

Mask = st.Value | None


class Blocks:
    """A value is an array with a row per thread, or one row if all agree, and a column per lane."""

    def __init__(
        self,
        kernel: Kernel,
        blocks: range,
        memory: Mapping[Buffer, Memory],
        scalars: Mapping[st.Value, Any],
        counts: Counts | None,
        maps: Mapping[TensorMap, TensorMap],  # for each of the kernel's, the one that is passed
    ) -> None:
        self.kernel, self.blocks, self.counts = kernel, blocks, counts
        self.memory, self.maps = dict(memory), maps
        self.values = {value: np.full((1, 1), x, value.dtype) for value, x in scalars.items()}
        self.registers: dict[st.Registers, Array] = {}
        self.thread = np.arange(blocks.start * kernel.block, blocks.stop * kernel.block)[:, None]
        self.active = np.ones((len(self.thread), 1), bool)
        self.copies: list[list[Callable[[], None]]] = [[]]  # groups under way, the last still open
        self.peers_run = False
        self.senders: dict[int, int] = {}  # the thread that sent each signal

    def value(self, value: st.Value) -> Array:
        if isinstance(value, st.Const) and value not in self.values:
            self.values[value] = np.full((1, 1), value.number, value.dtype)
        return self.values[value]

    def everyone(self, value: st.Value) -> Array:
        return np.broadcast_to(self.value(value), (len(self.thread), value.lanes))

    def run(self, body: Sequence[st.Statement]) -> None:
        for x in body:
            if type(x) is st.Let and x.args and x.op != "window" and not x.no_wrap:  # as most are
                args = [*map(self.value, x.args)]
                self.values[x.result] = arithmetic.apply(x.op, args, x.result.dtype)
            else:
                self.execute(x)

    def execute(self, statement: st.Statement) -> None:
        values, value = self.values, self.value
        match statement:
            case st.Let(result, "thread" | "block" as op):
                block, thread = np.divmod(self.thread, self.kernel.block)
                values[result] = (thread if op == "thread" else block).astype(result.dtype)
            case st.Let(result, "lane"):
                values[result] = np.arange(result.lanes, dtype=result.dtype)[None]
            case st.Let(result, "add", (x, y), no_wrap=True):
                values[result] = value(x) + value(y)
                if (self.active & (values[result] != value(x).astype(np.int64) + value(y))).any():
                    raise SimulationError("a sum wraps, whose terms a GPU would widen one by one")
            case st.Let(result, "window", (low, high, first)):
                start = np.where(self.active, value(first), 0)  # an idle thread's may be anything
                if ((start < 0) | (start > result.lanes)).any():
                    raise SimulationError("a window starts outside the lanes that it is cut from")
                values[result] = arithmetic.window(value(low), value(high), start)
            case st.Let(result, op, args):
                values[result] = arithmetic.apply(op, [value(arg) for arg in args], result.dtype)
            case st.Pick(result, source, lanes):
                values[result] = value(source)[:, lanes]
            case st.Get(result, registers, slot):
                values[result] = self.array(registers)[value(slot).item()].copy()
            case st.Set(registers, slot, new):
                np.copyto(self.array(registers)[value(slot).item()], value(new), "no", self.active)
            case st.Load(result, buffer, index, mask):
                values[result] = self.load(buffer, value(index), result.lanes, mask)
            case st.AtomicAdd(buffer, index, new, mask):
                memory, at, active = self.locate(buffer, value(index), 1, mask)
                memory.add(at, active, self.thread, value(new))
            case st.Store(buffer, index, new, mask, peer):
                self.store(buffer, value(index), value(new), mask, peer)
            case st.CopyAsync():
                self.start_copy(statement)
            case st.AwaitCopies(pending, close):
                if close:
                    self.copies.append([])
                while len(self.copies) > pending + 1:
                    for arrive in self.copies.pop(0):
                        arrive()
            case st.Prefetch():
                pass
            case signals.Send() | signals.Receive():
                self.signal(statement)
            case st.Shuffle(result, shuffled, distance):
                self.converged(WARP, "a shuffle")
                values[result] = self.everyone(shuffled)[np.arange(len(self.thread)) ^ distance]
            case st.Barrier(scope):
                self.barrier(scope)
            case st.For(counter, count, body):
                for k in range(int(value(count).max())):
                    values[counter] = np.full((1, 1), k, counter.dtype)
                    self.run_where(k < value(count), body)
            case st.If(condition, body):
                self.run_where(value(condition), body)
            case _:
                raise AssertionError(statement)

    def run_where(self, condition: Array, body: Sequence[st.Statement]) -> None:
        before = self.active
        self.active = before & condition
        if self.active.any():
            self.run(body)
        self.active = before

    def array(self, registers: st.Registers) -> Array:
        if registers not in self.registers:
            shape = (registers.count, len(self.thread), registers.lanes)
            self.registers[registers] = poison(shape, registers.dtype)
        return self.registers[registers]

    def locate(
        self, buffer: Buffer, index: Array, lanes: int, mask: Mask, overhang: bool = False
    ) -> tuple[Memory, Array, Array]:
        if buffer not in self.memory:
            self.memory[buffer] = SharedMemory(buffer, len(self.blocks), self.counts)
        memory = self.memory[buffer]
        active = self.active if mask is None else self.active & self.value(mask)
        at, active = memory.locate(index, lanes, active, overhang)
        if buffer.shared:
            at = at + (self.thread // self.kernel.block - self.blocks.start) * len(buffer.span)
        return memory, at, active

    def load(self, buffer: Buffer, index: Array, lanes: int, mask: Mask) -> Array:
        memory, at, active = self.locate(buffer, index, lanes, mask, overhang=not buffer.shared)
        return memory.read(at, active, self.thread)

    def store(
        self, buffer: Buffer, index: Array, new: Array, mask: Mask, peer: st.Value | None
    ) -> None:
        memory, at, active = self.locate(buffer, index, new.shape[1], mask)
        if peer is not None:
            rank, cluster = self.everyone(peer), self.kernel.cluster
            if not self.peers_run or (active & ((rank < 0) | (rank >= cluster))).any():
                raise memory.fail("a store to a block that is not known to run,")
            at = at + (rank - self.thread // self.kernel.block % cluster) * len(buffer.span)
        memory.write(at, active, self.thread, new)

    def start_copy(self, copy: st.CopyAsync) -> None:
        data = self.load(copy.buffer, self.value(copy.index), copy.lanes, copy.mask)
        if copy.mask is not None:
            data = np.where(self.value(copy.mask), data, np.zeros((), data.dtype))
        memory, at, active = self.locate(copy.destination, self.value(copy.to), copy.lanes, None)
        assert isinstance(memory, SharedMemory)
        self.copies[-1].append(memory.expect(at, active, self.thread, data))

    def signal(self, x: signals.Send | signals.Receive) -> None:
        memory, at, active = self.locate(x.buffer, self.value(x.index), 1, x.mask)
        at, words = at[active], memory.data[at[active]]
        if isinstance(x, signals.Send):
            if words.any() or len(np.unique(at)) < len(at):
                raise memory.fail("a signal that is sent twice, or was never cleared,")
            memory.data[at] = self.everyone(x.value)[active]
            self.senders.update(zip(at.tolist(), self.thread[active].tolist(), strict=True))
            return
        sent_by = np.array([self.senders.get(k, -1) for k in at.tolist()], int) // self.kernel.block
        if not words.all() or (sent_by >= self.thread[active] // self.kernel.block).any():
            raise memory.fail("a deadlock: a signal is awaited that no earlier block has sent,")
        self.values[x.result] = poison(active.shape, words.dtype)
        self.values[x.result][active] = words

    def converged(self, threads: int, what: str) -> None:
        groups = self.active.reshape(-1, threads)
        if (groups.any(1) != groups.all(1)).any():
            raise SimulationError(f"{what} is reached by only some of its {threads} threads")

    def barrier(self, scope: str) -> None:
        block = self.kernel.block
        group = {"warp": WARP, "block": block}.get(scope, block * self.kernel.cluster)
        self.converged(group, f"a {scope} barrier")
        self.peers_run |= scope == "peers"
        if scope not in ("started", "peers"):  # which order no memory accesses
            for memory in self.memory.values():
                memory.barrier(group, range(self.thread[0, 0], self.thread[-1, 0] + 1), self.active)
