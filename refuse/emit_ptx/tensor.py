"""Tensor cores in PTX: `mma.sync`, and the pipeline of copies and `wgmma` behind a tile's loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from refuse.dtypes import BF16, BOOL, F16, F32, I8, I32, I64, U8, U32, DType
from refuse.emit_ptx.assembly import operand_list, ptx, to_words
from refuse.emit_ptx.lower import PtxLowering
from refuse.kernel import statements as st, tensor
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP
from refuse.llvm.builder import Value, Variable

_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8", U8: "u8"}


def _sum_type(dtype: DType) -> str:
    return "s32" if dtype.itemsize == 1 else "f32"


class TensorLowering(PtxLowering):
    def parameters(self) -> list[str]:
        # Without "grid_constant", LLVM would copy each map to the stack, out of TMA's reach.
        declared = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
        return super().parameters() + [f"{declared} %m{k}" for k in range(len(self.kernel.maps))]

    def map_address(self, tensor_map: tensor.TensorMap) -> Value:
        return self.code.value(f"ptrtoint ptr %m{self.kernel.maps.index(tensor_map)} to i64", I64)

    def effect(self, statement: st.Statement) -> None:
        code, value = self.code, self.value
        match statement:
            case tensor.LoadMatrices(result, buffer, index, transposed):
                name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16"
                row = self.address(buffer, value(index))
                words = ptx(code, f"{name} {operand_list(0, 4)}, [$4];", row, results=[U32] * 4)
                self.values[result] = code.vector(words)
            case tensor.Mma():
                self.mma(statement)
            case tensor.ForTiles():
                self.pipeline = Pipeline(self, statement)
                self.pipeline.emit()
            case tensor.Multiply():
                self.pipeline.consume()
            case tensor.AwaitProduct():
                self.pipeline.finish_tile()
            case tensor.StoreBox(box, buffer, index):
                self.store_box(box, self.address(buffer, value(index)))
            case tensor.AwaitBoxes(pending):
                ptx(code, f"cp.async.bulk.wait_group.read {pending}; bar.warp.sync -1;")
            case _:
                super().effect(statement)

    def elect(self) -> Value:
        """True in one thread of the warp, always the same."""
        return ptx(self.code, "elect.sync _|$0, -1;", results=[BOOL])[0]

    def store_box(self, box: tensor.Box, source: Value) -> None:
        code, rank = self.code, len(box.corner)
        name = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
        text = f"{name} [$0, {operand_list(2, rank)}], [$1]; cp.async.bulk.commit_group;"
        ptx(code, "fence.proxy.async.shared::cta; bar.warp.sync -1;")
        with code.when(self.elect()):
            ptx(code, text, self.map_address(box.map), source, *map(self.value, box.corner))

    def mma(self, mma: tensor.Mma) -> None:
        code, name, total = self.code, _TYPES[mma.dtype], _sum_type(mma.dtype)
        words = to_words(self.value(mma.a)) + to_words(self.value(mma.b))
        if mma.dtype == F32:
            text = "cvt.rna.tf32.f32 $0, $1;"
            words = [ptx(code, text, w.view(F32), results=[U32], pure=True)[0] for w in words]
        form = f"m16n8k{32 // mma.dtype.itemsize}.row.col.{total}.{name}.{name}.{total}"
        c, a, b = operand_list(0, 4), operand_list(4, 4), operand_list(8, 2)
        sums = [self.value(mma.c).lane(k) for k in range(4)]
        sums = ptx(code, f"mma.sync.aligned.{form} {c}, {a}, {b}, {c};", *words, tied=sums)
        self.values[mma.result] = code.vector(sums)


class Pipeline:
    """A ring of stages in shared memory, each with a `full` and an `empty` barrier.

    One producer thread waits for a stage to be empty, and has TMA fill it. Each
    consumer warp waits for it to be full, multiplies, and then counts towards its being empty.
    """

    def __init__(self, lowering: TensorLowering, loop: tensor.ForTiles) -> None:
        self.lowering, self.code, self.loop = lowering, lowering.code, loop
        self.at = next(k for k, s in enumerate(loop.body) if isinstance(s, tensor.Multiply))
        self.product: tensor.Multiply = loop.body[self.at]  # type: ignore[assignment]
        self.dtype = self.product.a[0].map.buffer.dtype
        self.stage_bytes = sum(box.nbytes for box in self.product.a + self.product.b)
        self.ring = lowering.shared + self.product.ring.offset
        self.stage, self.phase = Variable(self.code.int32(0)), Variable(self.code.int32(0))
        self.previous = Variable(self.code.int32(0))  # the stage that is still being multiplied

    def full(self, stage: Value | int) -> Value:
        return self.ring + self.product.stages * self.stage_bytes + stage * 8

    def empty(self, stage: Value | int) -> Value:
        return self.full(stage) + self.product.stages * 8

    def emit(self) -> None:
        code, lowering = self.code, self.lowering
        thread = lowering.coordinate("thread")
        consumers = tensor.consumers(lowering.kernel.block) // 32  # warps
        # Through a shuffle, ptxas can see that a whole warp agrees, and use its uniform registers.
        (self.warp,) = ptx(code, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", thread >> 5, results=[I32])
        self.first_in_warp = (thread & 31).equals(0)
        with code.when(thread.equals(0)):
            for tensor_map in lowering.kernel.maps:
                ptx(code, "prefetch.tensormap [$0];", lowering.map_address(tensor_map))
            for stage in range(self.product.stages):
                for barrier, count in (self.full(stage), 1), (self.empty(stage), consumers):
                    ptx(code, f"mbarrier.init.shared::cta.b64 [$0], {count};", barrier)
            ptx(code, "fence.proxy.async.shared::cta;")
        ptx(code, "bar.sync 0;")

        # Three warpgroups get 168 registers each, too few for a wide tile unless one gives way.
        crowded = lowering.kernel.block == 3 * WARPGROUP and self.product.sums.count > 8
        with code.when(self.warp >= consumers):
            if crowded:
                ptx(code, "setmaxnreg.dec.sync.aligned.u32 40;")
            with code.when(self.warp.equals(consumers)), code.when(lowering.elect()), self.tiles():
                lowering.block([s for s in self.loop.body[: self.at] if isinstance(s, st.Let)])
                self.produce()
            code.emit("ret void")
            code.emit(f"{code.fresh('unreached')}:")
        if crowded:
            ptx(code, "setmaxnreg.inc.sync.aligned.u32 232;")
        with self.tiles():
            lowering.block(self.loop.body)
        ptx(code, "cp.async.bulk.wait_group.read 0;")  # shared memory must outlive the last stores

    @contextmanager
    def tiles(self) -> Iterator[None]:
        lowering, loop = self.lowering, self.loop
        count, stride = lowering.value(loop.count), lowering.value(loop.stride)
        first = lowering.coordinate("block")
        with self.code.loop(count, first, stride, unroll=False) as lowering.values[loop.counter]:
            yield

    @contextmanager
    def steps(self) -> Iterator[tuple[Value, Value]]:
        """Each step of a tile, with its stage. The phase flips whenever the ring wraps."""
        with self.code.loop(self.lowering.value(self.product.steps), unroll=False) as step:
            stage = self.stage.get()
            yield step, stage
            wraps = stage.equals(self.product.stages - 1)
            self.stage.set(wraps.select(0, stage + 1))
            self.phase.set(wraps.select(self.phase.get() ^ 1, self.phase.get()))

    def wait(self, barrier: Value, phase: Value) -> None:
        """It gives up after some seconds with a trap, so that a fault cannot hang the card."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @p bra DONE;"
        elapsed = "mov.u64 t, %clock64; sub.u64 t, t, start; setp.lt.u64 p, t, 0x1000000000;"
        text = f"{{ .reg .pred p; .reg .u64 start, t; {attempt} mov.u64 start, %clock64; "
        text += f"AGAIN: {attempt} {elapsed} @p bra AGAIN; trap; DONE: }}"
        ptx(self.code, text, barrier, phase)

    def produce(self) -> None:
        product = self.product
        with self.steps() as (step, stage):
            self.wait(self.empty(stage), self.phase.get() ^ 1)
            text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {self.stage_bytes};"
            ptx(self.code, text, self.full(stage))
            to = self.ring + stage * self.stage_bytes
            for boxes, along_k in zip((product.a, product.b), product.along_k, strict=True):
                for box in boxes:
                    corner = [self.lowering.value(x) for x in box.corner]
                    corner[0 if along_k else 1] += step * (ROW_BYTES // self.dtype.itemsize)
                    self.load_box(box.map, corner, to, self.full(stage))
                    to += box.nbytes

    def load_box(self, view: tensor.TensorMap, corner: list[Value], to: Value, full: Value) -> None:
        rank = len(corner)
        name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        text = f"{name} [$0], [$1, {operand_list(3, rank)}], [$2];"
        ptx(self.code, text, to, self.lowering.map_address(view), full, *corner)

    def consume(self) -> None:
        code, product = self.code, self.product
        count, a_bytes = 4 * product.sums.count, sum(box.nbytes for box in product.a)
        # The first step ignores these. Left undefined, ptxas before 12.9 serialises every wgmma.
        self.sums = [Variable(code.constant(0, product.sums.dtype)) for _ in range(count)]
        with self.steps() as (step, stage):
            self.wait(self.full(stage), self.phase.get())
            start = self.ring + stage * self.stage_bytes
            left = self.descriptors(start + (self.warp >> 2) * (64 * ROW_BYTES), product.along_k[0])
            right = self.descriptors(start + a_bytes, product.along_k[1])
            products = " ".join(self.wgmma(count, k) for k in range(len(left)))
            text = f"wgmma.fence.sync.aligned; {products} wgmma.commit_group.sync.aligned;"
            self.update(text, step > 0, *left, *right)
            ptx(code, "wgmma.wait_group.sync.aligned 1;")
            self.release(step > 0)
            self.previous.set(stage)

    def finish_tile(self) -> None:
        self.update("wgmma.wait_group.sync.aligned 0;")
        # When ptxas 13 merges two conversions of sums, it forgets that they wait for this, and
        # may move them up. It moves nothing across a loop, so here is one that hardly repeats.
        again = "AGAIN: mov.u32 t, %clock; setp.eq.u32 p, t, 0; @p bra AGAIN;"
        ptx(self.code, f"{{ .reg .pred p; .reg .u32 t; {again} }}")
        self.release(self.code.constant(True, BOOL))
        for slot in range(self.product.sums.count):
            fragment = self.code.vector([x.get() for x in self.sums[4 * slot : 4 * slot + 4]])
            self.lowering.set(self.product.sums, self.code.int32(slot), fragment)

    def update(self, text: str, *args: Value) -> None:
        results = ptx(self.code, text, *args, tied=[x.get() for x in self.sums])
        for variable, result in zip(self.sums, results, strict=True):
            variable.set(result)

    def release(self, condition: Value) -> None:
        text, barrier = "mbarrier.arrive.shared::cta.b64 _, [$0];", self.empty(self.previous.get())
        self.lowering.predicated(text, condition & self.first_in_warp, barrier)

    def descriptors(self, address: Value, along_k: bool) -> list[Value]:
        """Where `wgmma` finds each 32 bytes of depth, in boxes with the 128-byte swizzle."""
        next_rows = 8 * ROW_BYTES
        next_box, next_k = (16, 32) if along_k else (64 * ROW_BYTES, 16 * ROW_BYTES)
        fields = 1 << 62 | next_rows >> 4 << 32 | next_box >> 4 << 16
        first = ((address & 0x3FFFF) >> 4).instruction("zext", I64) | fields
        return [first + (k * next_k >> 4) for k in range(ROW_BYTES // 32)]

    def wgmma(self, count: int, k: int) -> str:
        """Its operands are the sums, whether to keep them, and the descriptors of a and of b."""
        size, name = self.dtype.itemsize, _TYPES[self.dtype]
        shape = f"m64n{2 * count}k{32 // size}.{_sum_type(self.dtype)}.{name}.{name}"
        keep = "1" if k else f"${count}"
        operands = [operand_list(0, count), f"${count + 1 + k}", f"${count + 5 + k}", keep]
        if size > 1:
            operands += ["1", "1"]  # the signs of a and b
        if size == 2:  # whether each is transposed
            operands += ["0" if along_k else "1" for along_k in self.product.along_k]
        return f"wgmma.mma_async.sync.aligned.{shape} {', '.join(operands)};"
