"""Simulated tensor cores, with the real layouts of fragments and boxes."""

from collections.abc import Callable
from functools import partial

import numpy as np

from refuse.dtypes import F32, DType, is_float
from refuse.kernel import statements as st, tensor
from refuse.kernel.tensor import ROW_BYTES
from refuse.simulator.memory import WARP, Array
from refuse.simulator.threads import Blocks


def _product(a: Array, b: Array, dtype: DType) -> Array:
    """`a @ b.T`, exactly enough that rounding it gives what the hardware would."""
    if a.dtype == F32:  # as TF32, which keeps 10 bits of mantissa
        rounded = [((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(F32) for x in (a, b)]
        a, b = np.where(np.isnan(a), a, rounded[0]), np.where(np.isnan(b), b, rounded[1])
    exact = a.astype(np.float64) @ b.astype(np.float64).swapaxes(-1, -2)
    return exact.astype(dtype if is_float(dtype) else np.int64).astype(dtype)


def _to_fragments(matrix: Array) -> Array:
    """[warps, 16 rows, 8 * n columns] as [n fragments, threads, 4]."""
    warps, _, columns = matrix.shape
    split = matrix.reshape(warps, 2, 8, columns // 8, 4, 2)
    return split.transpose(3, 0, 2, 4, 1, 5).reshape(columns // 8, warps * WARP, 4)


class TensorBlocks(Blocks):
    def execute(self, statement: st.Statement) -> None:
        match statement:
            case tensor.LoadMatrices():
                self.load_matrices(statement)
            case tensor.Mma():
                self.mma(statement)
            case tensor.ForTiles():
                self.for_tiles(statement)
            case tensor.Multiply():
                self.pending = statement
            case tensor.AwaitProduct():
                self.multiply(self.pending)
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
        def rows(words: st.Value, halves: int) -> Array:
            split = self.everyone(words).reshape(-1, 8, 4, 2, halves).transpose(0, 4, 1, 3, 2)
            return np.ascontiguousarray(split).reshape(-1, 8 * halves, 8).view(mma.dtype)

        (fragment,) = _to_fragments(_product(rows(mma.a, 2), rows(mma.b, 1), mma.result.dtype))
        self.values[mma.result] = self.value(mma.c) + fragment

    def for_tiles(self, loop: tensor.ForTiles) -> None:
        self.boxes: list[Callable[[], None]] = []
        block, thread = np.divmod(self.thread, self.kernel.block)
        count, stride = self.value(loop.count).item(), self.value(loop.stride).item()
        for first in range(0, count, stride):
            self.values[loop.counter] = (block + first).astype(loop.counter.dtype)
            multiplies = thread < tensor.consumers(self.kernel.block)
            self.run_where((block + first < count) & multiplies, loop.body)
        self.await_boxes(0)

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

    def multiply(self, product: tensor.Multiply) -> None:
        def operand(boxes: tuple[tensor.Box, ...], along_k: bool, thread: int) -> Array:
            parts = []
            for box in boxes:
                width, rows = box.map.box[:2]
                depth = self.value(product.steps).item() * width
                corner = [int(self.everyone(x)[thread, 0]) for x in box.corner]
                shape = (depth, rows) if along_k else (width, depth)
                at, inside = self.locate_box(box.map, corner, shape)
                data = self.memory[box.map.buffer].read(at, inside, self.thread[thread])
                data[~inside] = 0
                parts.append(data if along_k else data.T)
            return np.concatenate(parts)

        for first in np.flatnonzero(self.active[:: self.kernel.block, 0]) * self.kernel.block:
            a = operand(product.a, product.along_k[0], int(first))
            b = operand(product.b, product.along_k[1], int(first))
            by_warp = _product(a, b, product.sums.dtype).reshape(len(a) // 16, 16, len(b))
            self.array(product.sums)[:, first : first + 2 * len(a)] = _to_fragments(by_warp)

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
