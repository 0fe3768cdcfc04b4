"""What is NVPTX alone: thread numbers, memory accesses, shuffles, barriers and clusters.

Accesses are inline PTX with a predicate. A branch per masked access would hide from ptxas which
loads it may issue together, and would give LLVM many more blocks to compile.
"""

from refuse.dtypes import BOOL, I32, I64, U8, U32, DType
from refuse.emit_ptx.assembly import Gpu, from_words, operand_list, ptx, to_words
from refuse.kernel import Buffer, Kernel, Target, statements as st
from refuse.llvm import scalar
from refuse.llvm.builder import Value
from refuse.llvm.lower import Lowering, by_lane

_SHARED = "@shared = external addrspace(3) global [0 x i8], align 1024"
_WIDTHS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_BARRIERS = {
    "warp": "bar.warp.sync -1;",
    "block": "bar.sync 0;",
    "cluster": "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;",
    "started": "barrier.cluster.arrive.relaxed.aligned;",
    "peers": "barrier.cluster.wait.aligned;",
}


class PtxLowering(Lowering):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, Gpu(target.has.compute_capability))
        self.target = target
        self.pointers = {x: Value(self.code, f"%p{k}", I64) for k, x in enumerate(kernel.buffers)}
        for k, value in enumerate(kernel.scalars):
            self.values[value] = Value(self.code, f"%s{k}", value.dtype)
        self.module.globals["shared"] = _SHARED
        self.shared = self.code.value("ptrtoint ptr addrspace(3) @shared to i32", I32)

    def text(self, symbol: str) -> str:
        kernel = self.kernel
        parameters = ", ".join(self.parameters())
        self.block(kernel.body)
        self.code.emit("ret void")
        attributes = {
            "reqntid": kernel.block,
            "minctasm": kernel.min_blocks_per_sm,
            "cluster_dim": kernel.cluster if kernel.cluster > 1 else None,
        }
        listed = " ".join(f'"nvvm.{name}"="{value}"' for name, value in attributes.items() if value)
        self.code.finish(symbol, f"ptx_kernel void @{symbol}({parameters}) {listed}")
        return str(self.module)

    def parameters(self) -> list[str]:
        declared = [str(pointer) for pointer in self.pointers.values()]
        for value in self.kernel.scalars:
            dtype = U8 if value.dtype == BOOL else value.dtype
            passed = Value(self.code, self.values[value].name, dtype)
            declared.append(str(passed))
            self.values[value] = scalar.apply("cast", [passed], value.dtype)
        return declared

    def coordinate(self, name: str) -> Value:
        register = "tid" if name == "thread" else "ctaid"
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{register}.x", I32, 1)

    def effect(self, statement: st.Statement) -> None:
        code, value, optional = self.code, self.value, self.optional
        match statement:
            case st.Load(result, buffer, index, mask):
                self.values[result] = self.load(buffer, value(index), result.lanes, optional(mask))
            case st.AtomicAdd(buffer, index, added, mask):
                text = f"red.global.add.u{8 * buffer.dtype.itemsize} [$0], $1;"
                address = self.address(buffer, value(index))
                self.predicated(text, optional(mask), address, value(added))
            case st.Store(buffer, index, stored, mask, peer):
                self.store(buffer, value(index), value(stored), optional(mask), optional(peer))
            case st.CopyAsync(destination, to, buffer, index, lanes, mask):
                size = lanes * buffer.dtype.itemsize
                text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}"
                ends = self.address(destination, value(to)), self.address(buffer, value(index))
                if mask is None:
                    ptx(code, text + ";", *ends)
                else:
                    ptx(code, text + ", $2;", *ends, value(mask).select(code.int32(size), 0))
            case st.AwaitCopies(pending, close):
                if self.target.has.async_copy:
                    commit = "cp.async.commit_group; " if close else ""
                    ptx(code, f"{commit}cp.async.wait_group {pending};")
            case st.Prefetch(buffer, index, mask):
                address = self.address(buffer, value(index))
                self.predicated("prefetch.global.L2 [$0];", optional(mask), address)
            case st.Shuffle(result, shuffled, distance):
                text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"
                words = [ptx(code, text, x, results=[U32])[0] for x in to_words(value(shuffled))]
                self.values[result] = from_words(words, result.dtype, result.lanes)
            case st.Barrier(scope):
                ptx(code, _BARRIERS[scope])
            case _:
                raise AssertionError(statement)

    def address(self, buffer: Buffer, index: Value) -> Value:
        size = buffer.dtype.itemsize
        if buffer.shared:
            return scalar.apply("cast", [index], I32) * size + self.shared + buffer.offset
        base, offset = self.split(index)
        return scalar.apply("cast", [base], I64) * size + self.pointers[buffer] + offset * size

    def in_peer(self, address: Value, peer: Value) -> Value:
        within = peer & (self.kernel.cluster - 1)  # a masked thread's peer may not exist
        text = "mapa.shared::cluster.u32 $0, $1, $2;"
        return ptx(self.code, text, address, within, results=[I32], pure=True)[0]

    def predicated(self, text: str, mask: Value | None, *args: Value) -> None:
        if mask is None:
            ptx(self.code, text, *args)
        else:
            ptx(self.code, f"@${len(args)} {text}", *args, mask)

    def load(self, buffer: Buffer, index: Value, lanes: int, mask: Value | None) -> Value:
        if index.lanes > 1:
            return self.code.vector([self.load(buffer, i, 1, m) for i, m in by_lane(index, mask)])
        read_only = not buffer.shared and buffer not in self.kernel.written
        space = "shared" if buffer.shared else "global.nc" if read_only else "global"
        return self.read(space, self.address(buffer, index), buffer.dtype, lanes, mask)

    def read(
        self, space: str, address: Value, dtype: DType, lanes: int, mask: Value | None
    ) -> Value:
        words = []
        for offset, size, count in _chunks(dtype, lanes):
            text = f"ld.{space}.{_WIDTHS[size]} {operand_list(0, count)}, [${count}+{offset}];"
            args = [address]
            if mask is not None:  # defined either way, or the registers would count as live before
                text = "".join(f"mov.b32 ${k}, 0; " for k in range(count)) + f"@${count + 1} {text}"
                args.append(mask)
            words += ptx(self.code, text, *args, results=[U32] * count, pure=space == "global.nc")
        return from_words(words, dtype, lanes)

    def store(
        self, buffer: Buffer, index: Value, value: Value, mask: Value | None, peer: Value | None
    ) -> None:
        if index.lanes > 1:
            for k, (i, m) in enumerate(by_lane(index, mask)):
                self.store(buffer, i, value.lane(k), m, peer)
            return
        address, words = self.address(buffer, index), to_words(value)
        space = "shared" if buffer.shared else "global"
        if peer is not None:
            address, space = self.in_peer(address, peer), "shared::cluster"
        for offset, size, count in _chunks(buffer.dtype, value.lanes):
            text = f"st.{space}.{_WIDTHS[size]} [$0+{offset}], {operand_list(1, count)};"
            self.predicated(text, mask, address, *words[offset // 4 :][:count])


def _chunks(dtype: DType, lanes: int) -> list[tuple[int, int, int]]:
    """The offset, bytes and registers of each instruction that an access takes."""
    nbytes = lanes * dtype.itemsize
    size = min(nbytes, 16)
    return [(offset, size, max(1, size // 4)) for offset in range(0, nbytes, size)]
