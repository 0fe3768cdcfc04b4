"""Simulated tensor cores, with the real layouts of fragments and boxes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from refuse.dtypes import F32, DType, is_float
from refuse.errors import SimulationError
from refuse.kernel import statements as st, tensor
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP
from refuse.simulator.memory import WARP, Array, poison
from refuse.simulator.pipeline import Pipeline
from refuse.simulator.threads import Blocks


def _as_tf32(x: Array) -> Array:
    """Rounded to 10 bits of mantissa."""
    return np.where(np.isnan(x), x, ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(F32))


def _product(a: Array, b: Array, dtype: DType) -> Array:
    """`a @ b.T`, exactly enough that rounding it gives what the hardware would."""
    if a.dtype == F32:
        a, b = _as_tf32(a), _as_tf32(b)
    exact = a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)
    return exact.astype(dtype if is_float(dtype) else np.int64).astype(dtype)


def _to_fragments(matrix: Array) -> Array:
    """[warps, 16 rows, 8 * n columns] as [2 * n slots, threads, 2]."""
    warps, _, columns = matrix.shape
    split = matrix.reshape(warps, 2, 8, columns // 8, 4, 2)
    return split.transpose(3, 1, 0, 2, 4, 5).reshape(columns // 4, warps * WARP, 2)


def _from_fragments(slots: Array) -> Array:
    """[2 * n slots, threads, 2] as [rows, 8 * n columns]."""
    split = slots.reshape(len(slots) // 2, 2, -1, 8, 4, 2)
    return split.transpose(2, 1, 3, 0, 4, 5).reshape(-1, 4 * len(slots))


class TensorBlocks(Blocks):
    pipelines: Sequence[Pipeline] = ()  # one for each block

    def execute(self, statement: st.Statement) -> None:
        match statement:
            case tensor.LoadMatrices():
                self.load_matrices(statement)
            case tensor.Mma():
                self.mma(statement)
            case tensor.Producer():
                self.produce(statement)
            case tensor.Consumers():
                self.consume(statement)
            case tensor.Fill(ring, boxes):
                corners = [np.hstack([self.everyone(x) for x in box.corner]) for box in boxes]
                for box, wanted in zip(boxes, corners, strict=True):
                    if box.sender is not None:
                        self.check_multicast(wanted)
                for pipeline, threads in self.each_block():
                    at = [corner[threads.stop].tolist() for corner in corners]
                    pipeline.fill(ring, partial(self.load_boxes, boxes, at, threads.stop))
            case tensor.Acquire() | tensor.Release() | tensor.Turn():
                for pipeline, _ in self.each_block():
                    pipeline.synchronize(statement)
            case tensor.LoadStage():
                self.load_stage(statement)
            case tensor.Wgmma():
                for pipeline, threads in self.each_block():
                    self.wgmma(statement, pipeline, threads)
            case tensor.AwaitProducts(pending, named):
                for pipeline, threads in self.each_block():
                    for sums, values in pipeline.await_products(pending, named):
                        self.array(sums)[:, threads] = values
            case st.Set(registers) if self.pipelines:
                for pipeline, _ in self.each_block(together=False):
                    pipeline.check_free(registers)
                super().execute(statement)
            case tensor.StoreBox():
                self.barrier("warp")
                corner = [self.everyone(x)[::WARP, 0] for x in statement.box.corner]
                index = self.everyone(statement.index)
                self.boxes.append(partial(self.store_boxes, statement, index, corner, self.active))
            case tensor.AwaitBoxes(pending):
                self.await_boxes(pending)
            case _:
                super().execute(statement)

    def load_matrices(self, load: tensor.LoadMatrices) -> None:
        self.converged(WARP, "a matrix load")
        lanes = 16 // load.buffer.dtype.itemsize
        rows = self.load(load.buffer, self.value(load.index), lanes, None)
        matrices = np.ascontiguousarray(rows).view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if load.transposed else matrices
        words = np.ascontiguousarray(matrices).view(np.uint32).reshape(-1, 4, WARP)
        self.values[load.result] = words.swapaxes(1, 2).reshape(-1, 4)

    def mma(self, mma: tensor.Mma) -> None:
        def rows(parts: Sequence[st.Value], halves: int) -> Array:
            words = np.hstack([self.everyone(x).copy().view(np.uint32) for x in parts])
            split = words.reshape(-1, 8, 4, 2, halves).transpose(0, 4, 1, 3, 2)
            return np.ascontiguousarray(split).reshape(-1, 8 * halves, 8).view(mma.dtype)

        self.converged(WARP, "a product")
        fragment = _to_fragments(_product(rows(mma.a, 2), rows([mma.b], 1), mma.sums.dtype))
        sums = self.array(mma.sums)[self.value(mma.slot).item() :][:2]
        np.add(sums, fragment, out=sums, where=self.active)

    def produce(self, producer: tensor.Producer) -> None:
        """It only lists its fills. Each happens once a consumer waits for it, if it can."""
        self.pipelines = [Pipeline() for _ in self.blocks]
        block = self.kernel.block
        self.run_where(self.thread % block == tensor.consumers(block), producer.body)

    def consume(self, consumers: tensor.Consumers) -> None:
        self.boxes: list[Callable[[], None]] = []
        block = self.kernel.block
        self.run_where(self.thread % block < tensor.consumers(block), consumers.body)
        self.await_boxes(0)
        for pipeline in self.pipelines:
            pipeline.check_drained()

    def each_block(self, together: bool = True) -> Iterator[tuple[Pipeline, slice]]:
        """The blocks that are here, each with its consumers. Its producer is the next thread."""
        block, count = self.kernel.block, tensor.consumers(self.kernel.block)
        active = self.active.reshape(-1, block)
        if together and (active[:, :count].any(1) != active[:, :count].all(1)).any():
            raise SimulationError("only some of a block's consumers reach a step of its pipeline")
        for k in np.flatnonzero(active.any(1)).tolist():
            yield self.pipelines[k], slice(k * block, k * block + count)

    def check_multicast(self, corner: Array) -> None:
        """Each block is then given the box as if it had fetched it itself."""
        block = self.kernel.block
        wanted = np.hstack([self.active, corner * self.active])[tensor.consumers(block) :: block]
        peers = wanted.reshape(-1, self.kernel.cluster, wanted.shape[1])
        if self.kernel.cluster == 1 or (peers != peers[:, :1]).any():
            raise SimulationError("a box is sent to a cluster whose blocks do not all want it")

    def locate_box(
        self, tensor_map: tensor.TensorMap, corner: list[int], shape: tuple[int, int]
    ) -> tuple[Array, Array]:
        """Rows by columns of elements from a corner, and which of them are inside the map."""
        across, down = (start + np.arange(n) for start, n in zip(corner, shape, strict=False))
        given = self.maps[tensor_map]
        at, inside = np.array(given.offset - given.buffer.span.start), np.array(True)
        index: list[Array] = [across[None], down[:, None], *map(np.array, corner[2:])]
        for i, size, stride in zip(index, given.sizes, given.strides, strict=True):
            at, inside = at + i * stride, inside & (i >= 0) & (i < size)
        if (inside & ((at < 0) | (at >= len(given.buffer.span)))).any():
            raise self.memory[tensor_map.buffer].fail("a box out of bounds")
        return at, inside

    def load_boxes(
        self, boxes: Sequence[tensor.Box], corners: Sequence[list[int]], thread: int
    ) -> Array:
        """What a stage holds, as if it were not swizzled."""
        parts = []
        for box, corner in zip(boxes, corners, strict=True):
            width, rows = box.map.box[:2]
            at, inside = self.locate_box(box.map, corner, (width, rows))
            part = self.memory[box.map.buffer].read(at, inside, self.thread[thread])
            part[~inside] = 0
            parts.append(_as_tf32(part) if box.map.tf32 else part)
        return np.concatenate(parts).ravel()

    def load_stage(self, load: tensor.LoadStage) -> None:
        dtype, lanes = load.result.dtype, load.result.lanes
        offset = self.everyone(load.offset) + self.value(load.step)
        unswizzled = offset ^ (offset // ROW_BYTES % 8 * 16)
        result = self.values[load.result] = poison((len(self.thread), lanes), dtype)
        for pipeline, threads in self.each_block():
            at = unswizzled[threads] // dtype.itemsize + np.arange(lanes)
            result[threads] = pipeline.latest(load.ring)[at]

    def wgmma(self, product: tensor.Wgmma, pipeline: Pipeline, threads: slice) -> None:
        """The sums are poison until they are awaited."""
        size, sums = product.dtype.itemsize, self.array(product.sums)[:, threads]

        def operand(x: tensor.SharedMatrix | st.Registers, side: int) -> Array:
            if isinstance(x, st.Registers):
                return _from_fragments(self.array(x)[:, threads])[:, : product.depth_bytes // size]
            index: Any = np.ogrid[:side, : product.depth_bytes : size]
            return pipeline.latest(x.ring)[x.at(index[0], index[1], size) // size]

        a = operand(product.a, sums.shape[1] // WARPGROUP * 64)
        b = operand(product.b, 4 * len(sums))
        values = _to_fragments(_product(a, b, sums.dtype).reshape(-1, 16, len(b)))
        pipeline.start(product, values, sums)
        sums[...] = poison(sums.shape, sums.dtype)

    def await_boxes(self, pending: int) -> None:
        """Boxes are read at the last moment, so one that was overwritten too early shows."""
        while len(self.boxes) > pending:
            self.boxes.pop(0)()
        self.barrier("warp")

    def store_boxes(
        self, store: tensor.StoreBox, index: Array, corner: list[Array], active: Array
    ) -> None:
        tensor_map, slabs = store.box.map, self.memory[store.buffer]
        width, rows = tensor_map.box[:2]
        row, column = np.ogrid[:rows, :width]
        per_chunk = width * 16 // ROW_BYTES
        chunk, in_chunk = np.divmod(column, per_chunk)
        swizzled = row * width + (chunk ^ (row % 8)) * per_chunk + in_chunk
        for warp in np.flatnonzero(active[::WARP, 0]):
            thread = warp * WARP
            start = thread // self.kernel.block * len(store.buffer.span) + index[thread, 0]
            at, inside = self.locate_box(tensor_map, [int(x[warp]) for x in corner], (width, rows))
            values = slabs.data[start + swizzled]
            self.memory[tensor_map.buffer].write(at, inside, self.thread[thread], values)
