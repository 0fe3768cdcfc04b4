"""Tensor cores in PTX: `mma.sync`, `wgmma`, and the boxes that TMA moves for it."""

from collections.abc import Sequence

from refuse.dtypes import BF16, F16, F32, I8, I32, I64, U8, U32, DType
from refuse.emit_ptx.assembly import elect, operand_list, ptx, to_words
from refuse.emit_ptx.lower import PtxLowering
from refuse.emit_ptx.pipeline import Pipeline, receive
from refuse.kernel import signals, statements as st, tensor
from refuse.kernel.tensor import ROW_BYTES
from refuse.llvm.builder import Value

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
            case tensor.Producer():
                self.pipeline = Pipeline(self, statement)
                self.pipeline.produce([*map(self.map_address, self.kernel.maps)])
            case tensor.Consumers():
                self.pipeline.consume(statement)
            case tensor.Fill(ring, boxes):
                to, full = self.pipeline.reserve(ring)
                for box in boxes:
                    self.load_box(box, to, full)
                    to += box.nbytes
            case tensor.Acquire(ring):
                self.pipeline.acquire(ring)
            case tensor.Release(ring, age):
                self.pipeline.release(ring, age)
            case tensor.LoadStage(result, ring, offset, step):
                terms = self.pipeline.latest(ring), value(offset)  # which LLVM must not regroup
                (base,) = ptx(self.code, "add.s32 $0, $1, $2;", *terms, results=[I32], pure=True)
                address = base + value(step)
                self.values[result] = self.read("shared", address, result.dtype, result.lanes, None)
            case tensor.Turn(take):
                self.pipeline.turn(take)
            case tensor.Wgmma():
                self.wgmma(statement)
            case tensor.AwaitProducts():
                self.await_products(statement)
            case tensor.StoreBox(box, buffer, index):
                self.store_box(box, self.address(buffer, value(index)))
            case tensor.AwaitBoxes(pending):
                ptx(code, f"cp.async.bulk.wait_group.read {pending}; bar.warp.sync -1;")
            case signals.Send(buffer, index, word, mask):
                args = self.address(buffer, value(index)), value(word)
                self.predicated("st.relaxed.gpu.global.u64 [$0], $1;", self.optional(mask), *args)
            case signals.Receive(result, buffer, index, mask):
                address = self.address(buffer, value(index))
                self.values[result] = receive(address, self.optional(mask))
            case _:
                super().effect(statement)

    def load_box(self, box: tensor.Box, to: Value, full: Value) -> None:
        rank = len(box.corner)
        name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        text, is_sender = f"{name} [$0], [$1, {operand_list(3, rank)}], [$2];", None
        if box.sender is not None:
            cluster = self.kernel.cluster
            text = text.replace(" ", ".multicast::cluster ", 1).replace(";", f", {2**cluster - 1};")
            is_sender = (self.coordinate("block") & (cluster - 1)).equals(box.sender)
        corner = map(self.value, box.corner)
        self.predicated(text, is_sender, to, self.map_address(box.map), full, *corner)

    def store_box(self, box: tensor.Box, source: Value) -> None:
        code, rank = self.code, len(box.corner)
        name = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
        text = f"@$0 {name} [$1, {operand_list(3, rank)}], [$2]; @$0 cp.async.bulk.commit_group;"
        ptx(code, "fence.proxy.async.shared::cta; bar.warp.sync -1;")
        # With a branch here, ptxas would keep the loops' counters out of its uniform registers.
        ptx(
            code, text, elect(code), self.map_address(box.map), source, *map(self.value, box.corner)
        )

    def mma(self, mma: tensor.Mma) -> None:
        code, name, total = self.code, _TYPES[mma.dtype], _sum_type(mma.dtype)
        words = [word for x in (*mma.a, mma.b) for word in to_words(self.value(x))]
        if mma.dtype == F32:
            text = "cvt.rna.tf32.f32 $0, $1;"
            words = [ptx(code, text, w.view(F32), results=[U32], pure=True)[0] for w in words]
        form = f"m16n8k{32 // mma.dtype.itemsize}.row.col.{total}.{name}.{name}.{total}"
        c, a, b = operand_list(0, 4), operand_list(4, 4), operand_list(8, 2)
        slots = [self.value(mma.slot), self.value(mma.slot) + 1]
        text = f"mma.sync.aligned.{form} {c}, {a}, {b}, {c};"
        self.put(mma.sums, slots, ptx(code, text, *words, tied=self.take(mma.sums, slots)))

    def slots_of(self, registers: st.Registers) -> list[Value]:
        return [self.code.int32(k) for k in range(registers.count)]

    def take(self, sums: st.Registers, slots: Sequence[Value]) -> list[Value]:
        pairs = [self.get(sums, slot) for slot in slots]
        return [pair.lane(k) for pair in pairs for k in range(2)]

    def put(self, sums: st.Registers, slots: Sequence[Value], values: Sequence[Value]) -> None:
        for k, slot in enumerate(slots):
            self.set(sums, slot, self.code.vector(values[2 * k : 2 * k + 2]))

    def wgmma(self, product: tensor.Wgmma) -> None:
        """One instruction for each 32 bytes of depth, as one group."""
        sums, a, b, dtype = product.sums, product.a, product.b, product.dtype
        size, name, count = dtype.itemsize, _TYPES[dtype], 2 * sums.count
        depths, slots = range(0, product.depth_bytes, 32), self.slots_of(sums)
        if isinstance(a, tensor.SharedMatrix):
            own_rows = self.pipeline.warpgroup * (a.at(64, 0, size) - a.offset)
            left, each, matrices = self.descriptors(a, depths, size, own_rows), 1, [a, b]
        else:
            words = self.slots_of(a)[: 4 * len(depths)]
            left, each, matrices = [self.get(a, slot).view(U32) for slot in words], 4, [b]
        flags = ["1", "1"] if size > 1 else []  # the signs of a and b
        if size == 2:  # whether each is transposed
            flags += ["0" if matrix.along_k else "1" for matrix in matrices]

        shape = f"m64n{2 * count}k{32 // size}.{_sum_type(dtype)}.{name}.{name}"
        text = "wgmma.fence.sync.aligned; "
        for k in range(len(depths)):
            operands = [operand_list(0, count), operand_list(count + each * k, each)]
            operands += [f"${count + len(left) + k}", "1" if k or product.accumulates else "0"]
            text += f"wgmma.mma_async.sync.aligned.{shape} {', '.join(operands + flags)}; "
        text += "wgmma.commit_group.sync.aligned;"
        tied = self.take(sums, slots) if product.accumulates else []
        fresh, right = [sums.dtype] * (count - len(tied)), self.descriptors(b, depths, size)
        self.put(sums, slots, ptx(self.code, text, *left, *right, results=fresh, tied=tied))

    def descriptors(
        self, matrix: tensor.SharedMatrix, depths: range, size: int, shift: Value | int = 0
    ) -> list[Value]:
        """Where `wgmma` finds each of these depths, in boxes with the 128-byte swizzle."""
        address = self.pipeline.latest(matrix.ring) + shift
        next_rows, next_panel = 8 * ROW_BYTES, 16 if matrix.along_k else matrix.panel_bytes
        fields = 1 << 62 | next_rows >> 4 << 32 | next_panel >> 4 << 16
        first = ((address & 0x3FFFF) >> 4).instruction("zext", I64) | fields
        return [first + (matrix.at(0, k, size) >> 4) for k in depths]

    def await_products(self, wait: tensor.AwaitProducts) -> None:
        tied = [x for sums in wait.sums for x in self.take(sums, self.slots_of(sums))]
        ready = ptx(self.code, f"wgmma.wait_group.sync.aligned {wait.pending};", tied=tied)
        if wait.sums and wait.fenced:
            # When ptxas 13 merges two conversions of sums, it forgets that they wait for this, and
            # may move them up. It moves nothing across a loop, so here is one that hardly repeats.
            again = "AGAIN: mov.u32 t, %clock; setp.eq.u32 p, t, 0; @p bra AGAIN;"
            ptx(self.code, f"{{ .reg .pred p; .reg .u32 t; {again} }}")
        for sums in wait.sums:
            self.put(sums, self.slots_of(sums), ready)
            ready = ready[2 * sums.count :]
