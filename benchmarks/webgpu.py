"""The WebGPU back end, beside shaders written by hand, and our CUDA product where there is one.

    python -m benchmarks.webgpu [--small]

Each time is the wall time of one call among many that are queued together, on arrays that stay on
the device, in the best round of a second's worth. Every result is checked first.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import refuse
from refuse import nn
from refuse.dtypes import F32
from refuse.emit_wgsl import default_emitter
from refuse.kernel import Buffer, Kernel

Array = NDArray[Any]
Work = Callable[[], Any]

GROUPS = 32

COPY = """
@group(0) @binding(1) var<storage, read> x: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
  let i = id.y * groups.x * 256u + id.x;
  y[i] = x[i];
}"""

# Group norm as it is usually written: a workgroup finds each group's statistics, and a second
# dispatch applies them. An `Item` is an f32, which counts as four equal ones, or a vector of four.
STATISTICS = """
@group(0) @binding(1) var<storage, read> x: array<Item>;
@group(0) @binding(2) var<storage, read_write> mean: array<f32>;
@group(0) @binding(3) var<storage, read_write> rstd: array<f32>;
var<workgroup> sums: array<vec2f, 256>;
@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3u) {
  var sum = Item();
  var squares = Item();
  for (var i = thread; i < PER_GROUP; i += 256u) {
    let v = x[group.x * PER_GROUP + i];
    sum += v;
    squares += v * v;
  }
  sums[thread] = vec2f(dot(vec4f(sum), vec4f(1.0)), dot(vec4f(squares), vec4f(1.0)));
  for (var step = 128u; step > 0u; step /= 2u) {
    workgroupBarrier();
    if thread < step { sums[thread] += sums[thread + step]; }
  }
  if thread == 0u {
    let moments = sums[0] / f32(4u * PER_GROUP);
    mean[group.x] = moments.x;
    rstd[group.x] = inverseSqrt(moments.y - moments.x * moments.x + 1e-5);
  }
}"""
NORMALISE = """
@group(0) @binding(1) var<storage, read> x: array<Item>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;
@group(0) @binding(4) var<storage, read> mean: array<f32>;
@group(0) @binding(5) var<storage, read> rstd: array<f32>;
@group(0) @binding(6) var<storage, read_write> y: array<Item>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
  let i = id.y * groups.x * 256u + id.x;
  let channel = i / PER_CHANNEL % CHANNELS;
  y[i] = (x[i] - mean[i / PER_GROUP]) * rstd[i / PER_GROUP] * weight[channel] + bias[channel];
}"""


def group_norm(x: Array, weight: Array, bias: Array) -> Any:
    return nn.group_norm(x, GROUPS, weight, bias, 1e-5, return_stats=True)


def cases(n: int) -> dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]]:
    """Each f32 function with its shapes. The largest array has about `n**2` elements."""
    rows, image = n * n // 4096, n // 64
    return {
        "bias and GELU": (lambda x, b: nn.gelu(x + b), [(rows, 4096), (4096,)]),
        "transpose": (lambda x: x.T.copy(), [(n, n)]),
        "softmax, rows of 4,096": (nn.softmax, [(rows, 4096)]),
        "softmax, rows of 128": (nn.softmax, [(n * n // 128, 128)]),
        "softmax, rows of 50,257": (nn.softmax, [(n * n // 50257, 50257)]),
        "layer norm, rows of 4,096": (
            lambda x, w, b: nn.layer_norm(x, w.shape, w, b),
            [(rows, 4096), (4096,), (4096,)],
        ),
        "group norm, three outputs": (group_norm, [(8, 512, image, image), (512,), (512,)]),
        "product": (np.matmul, [(n // 2, n // 2)] * 2),
    }


def seconds(work: Work, device: str = "webgpu", calls: int = 100) -> float:
    marker = refuse.to_device(np.zeros(1, F32), device)

    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        marker.numpy()  # which waits for all earlier work
        return (time.perf_counter() - start) / calls

    end, best = time.perf_counter() + calls / 100, once()  # an idle GPU takes a while to speed up
    while time.perf_counter() < end:
        best = min(best, once())
    return best


def by_hand(*dispatches: tuple[str, int, list[Any], list[Any]]) -> Work:
    """One submit of some shaders, each with its grid and the arrays that it reads and writes."""
    device, launches = default_emitter().device_memory, []
    for source, grid, reads, writes in dispatches:
        buffers = [Buffer("", F32, range(0)) for _ in reads + writes]
        kernel = Kernel("", grid, 256, [], buffers, set(buffers[len(reads) :]))
        launches.append((device.load(kernel, source.encode()), kernel, reads + writes))

    def work() -> None:
        for launch, kernel, arrays in launches:
            launch(kernel, [x._address for x in arrays], 0)
        device.submit()

    return work


def placed(*arrays: Array, device: str = "webgpu") -> list[Any]:
    return [refuse.to_device(x, device) for x in arrays]


def checked(results: Any, expected: Any) -> None:
    pairs = (x if isinstance(x, tuple | list) else [x] for x in (results, expected))
    for result, values in zip(*pairs, strict=True):
        np.testing.assert_allclose(result.numpy(), values, 1e-3, 1e-3 * np.abs(values).mean())


def two_dispatches(arrays: list[Array], expected: Any, lanes: int) -> Work:
    given, (y, mean, rstd) = placed(*arrays), placed(*map(np.zeros_like, expected))
    vectors, (images, channels, *_) = arrays[0].size // lanes, arrays[0].shape
    sizes = f"""const PER_GROUP = {vectors // images // GROUPS}u; const CHANNELS = {channels}u;
        const PER_CHANNEL = {vectors // images // channels}u;
        alias Item = {"f32" if lanes == 1 else "vec4f"};"""
    work = by_hand(
        (sizes + STATISTICS, images * GROUPS, given[:1], [mean, rstd]),
        (sizes + NORMALISE, vectors // 256, [*given, mean, rstd], [y]),
    )
    work()
    checked((y, mean, rstd), expected)
    return work


def host_seconds(calls: int) -> float:
    """Of a call whose kernel takes the device next to no time."""
    fn, (x,) = refuse.jit(nn.softmax), placed(np.ones((8, 64), F32))
    return seconds(lambda: fn(x), calls=calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="1 MiB in place of 256")
    n, calls = (512, 1) if parser.parse_args().small else (8192, 100)
    rng = np.random.default_rng(0)
    print(default_emitter().device_memory.name)

    values = rng.standard_normal(n * n, F32)
    x, y = placed(values, np.zeros_like(values))
    copy = seconds(by_hand((COPY, n * n // 1024, [x], [y])), calls=calls)
    checked(y, values)

    def show(name: str, work: Work, device: str = "webgpu") -> None:
        took = seconds(work, device, calls)
        print(f"{name:32}{took * 1e6:9,.1f} us{took / copy:7.2f} copies", flush=True)

    print(f"{'copy, by hand':32}{copy * 1e6:9,.1f} us")
    for name, (fn, shapes) in cases(n).items():
        arrays = [rng.standard_normal(shape, F32) for shape in shapes]
        fused, given, expected = refuse.jit(fn, dynamic=False), placed(*arrays), fn(*arrays)
        checked(fused(*given), expected)
        show(name, partial(fused, *given))
        if fn is group_norm:
            show("  by hand, in two dispatches", two_dispatches(arrays, expected, lanes=1))
            show("  and with vectors", two_dispatches(arrays, expected, lanes=4))
        if fn is np.matmul:
            with suppress(refuse.errors.DeviceError):  # there is no CUDA
                given = placed(*arrays, device="cuda")
                checked(fused(*given), expected)
                show("  on CUDA", partial(fused, *given), "cuda")
    print(f"{'host time of a call':32}{host_seconds(calls) * 1e6:9,.1f} us")


if __name__ == "__main__":
    main()
