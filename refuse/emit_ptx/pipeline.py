"""Warp specialisation in PTX: a producer, its consumers, and the barriers between them."""

from collections.abc import Sequence
from itertools import accumulate

from refuse.dtypes import BOOL, I32, U32, U64
from refuse.emit_ptx.assembly import elect, ptx
from refuse.emit_ptx.lower import PtxLowering
from refuse.kernel import statements as st, tensor
from refuse.kernel.tensor import WARPGROUP, Ring
from refuse.llvm.builder import Value, Variable


class Pipeline:
    """Each thread counts the stages that it has taken from each ring, which gives their phase."""

    def __init__(self, lowering: PtxLowering, producer: tensor.Producer) -> None:
        self.lowering, self.code, self.producer = lowering, lowering.code, producer
        rings = producer.rings
        starts = accumulate((16 * ring.stages for ring in rings), initial=producer.barriers.offset)
        self.barriers = dict(zip(rings, starts, strict=False))
        self.taken = {ring: Variable(self.code.constant(0, U32)) for ring in rings}
        self.consumers = tensor.consumers(lowering.kernel.block)
        self.thread = lowering.coordinate("thread")
        # Through a shuffle, ptxas can see that a whole warp agrees, and use its uniform registers.
        text = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
        (self.warp,) = ptx(self.code, text, self.thread >> 5, results=[I32])
        self.warpgroup, self.cluster = self.warp >> 2, lowering.kernel.cluster

    def produce(self, maps: Sequence[Value]) -> None:
        code, producer, warps = self.code, self.producer, self.consumers // 32
        with code.when(self.thread.equals(0)):
            for address in maps:
                ptx(code, "prefetch.tensormap [$0];", address)
            for ring in producer.rings:
                for stage in range(ring.stages):
                    for barrier, count in (
                        (self._full(ring, stage), 1),
                        (self._empty(ring, stage), warps * self.cluster),
                    ):
                        ptx(code, f"mbarrier.init.shared::cta.b64 [$0], {count};", barrier)
            ptx(code, "fence.proxy.async.shared::cta;")
            if self.cluster > 1:
                ptx(code, "fence.mbarrier_init.release.cluster;")
        ptx(code, "bar.sync 0;")
        if self.cluster > 1:
            ptx(code, "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")
        with code.when(self.warp >= warps):
            if producer.registers:
                ptx(code, f"setmaxnreg.dec.sync.aligned.u32 {producer.registers};")
            with code.when(self.warp.equals(warps)), code.when(elect(code)):
                self.lowering.block(producer.body)
                if self.cluster > 1:  # the barriers must outlive the peers' releases
                    for ring in producer.rings:
                        for _ in range(ring.stages):
                            self._next_empty(ring)
            code.emit("ret void")
            code.emit(f"{code.fresh('unreached')}:")

    def consume(self, consumers: tensor.Consumers) -> None:
        code = self.code
        takes_turns = any(isinstance(x, tensor.Turn) for x in st.walk(consumers.body))
        if consumers.registers:
            ptx(code, f"setmaxnreg.inc.sync.aligned.u32 {consumers.registers};")
        if takes_turns:  # the token starts, and ends, with the first warpgroup
            with code.when(self.warpgroup.equals(self.consumers // WARPGROUP - 1)):
                self.turn(take=False)
        self.lowering.block(consumers.body)
        if takes_turns:
            with code.when(self.warpgroup.equals(0)):
                self.turn(take=True)
        ptx(code, "cp.async.bulk.wait_group.read 0;")  # shared memory must outlive the last stores

    def turn(self, take: bool) -> None:
        """Each warpgroup has a named barrier, at which it meets the one before."""
        following = (self.warpgroup + 1).view(U32) % (self.consumers // WARPGROUP)
        verb, whose = ("sync", self.warpgroup) if take else ("arrive", following)
        ptx(self.code, f"bar.{verb} $0, {2 * WARPGROUP};", whose + 1)

    def reserve(self, ring: Ring) -> tuple[Value, Value]:
        """For the producer: the next stage once it is empty, and the barrier that counts it in."""
        stage = self._next_empty(ring)
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {ring.stage_bytes};"
        ptx(self.code, text, self._full(ring, stage))
        return self.latest(ring), self._full(ring, stage)

    def acquire(self, ring: Ring) -> None:
        stage, phase = self._next(ring)
        self._wait(self._full(ring, stage), phase)

    def release(self, ring: Ring, age: int) -> None:
        """A thread of each warp tells each block of the cluster."""
        text, lane = "mbarrier.arrive.shared::cta.b64 _, [$0];", self.thread & 31
        barrier = self._empty(ring, self._stage(ring, age))
        if self.cluster > 1:
            text = text.replace("::cta", "::cluster")
            barrier = self.lowering.in_peer(barrier, lane)
        self.lowering.predicated(text, lane < self.cluster, barrier)

    def latest(self, ring: Ring) -> Value:
        """The address of the stage that was taken last."""
        return self._stage(ring, 0) * ring.stage_bytes + self.lowering.shared + ring.buffer.offset

    def _next_empty(self, ring: Ring) -> Value:
        stage, phase = self._next(ring)
        self._wait(self._empty(ring, stage), phase ^ 1)
        return stage

    def _next(self, ring: Ring) -> tuple[Value, Value]:
        count = self.taken[ring].get()
        self.taken[ring].set(count + 1)
        return self._stage(ring, 0), count // ring.stages & 1

    def _stage(self, ring: Ring, age: int) -> Value:
        return ((self.taken[ring].get() - (1 + age)) % ring.stages).view(I32)

    def _full(self, ring: Ring, stage: Value | int) -> Value:
        return self.lowering.shared + self.barriers[ring] + stage * 8

    def _empty(self, ring: Ring, stage: Value | int) -> Value:
        return self._full(ring, stage) + ring.stages * 8

    def _wait(self, barrier: Value, phase: Value) -> None:
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
        ptx(self.code, _until(attempt), barrier, phase)


def receive(address: Value, mask: Value | None) -> Value:
    attempt = "mov.u64 $0, 1; @$2 ld.relaxed.gpu.global.u64 $0, [$1]; setp.ne.u64 p, $0, 0;"
    wanted = address.code.constant(True, BOOL) if mask is None else mask
    return ptx(address.code, _until(attempt), address, wanted, results=[U64])[0]


def _until(attempt: str) -> str:
    """Until it sets `p`. After some seconds it traps, so that a fault cannot hang the card."""
    attempt += " @p bra DONE;"
    elapsed = "mov.u64 t, %clock64; sub.u64 t, t, start; setp.lt.u64 p, t, 0x1000000000;"
    text = f"{{ .reg .pred p; .reg .u64 start, t; {attempt} mov.u64 start, %clock64; "
    return text + f"AGAIN: {attempt} {elapsed} @p bra AGAIN; trap; DONE: }}"
