"""A device as data: what it can do, its limits, and the thresholds that suit it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from refuse.concurrency import cached_property
from refuse.errors import ArgumentError

KB = 1024
SECTOR = 32  # bytes: the least that a GPU's memory reads or writes
LINE = 128  # bytes in a GPU's cache line


@dataclass(frozen=True)
class Capabilities:
    """The defaults describe the plainest GPU."""

    serial: bool = False  # a block is a single thread, as on a CPU
    unrolling: bool = True  # short loops unroll, so that arrays stay in registers
    unaligned_vectors: bool = False  # a vector may start anywhere, and be masked lane by lane
    launch_bounds: bool = False  # a kernel can trade registers for occupancy
    fast_exp: bool = False  # one instruction gives 2**x
    library_matmul: bool = False  # products go to the host's BLAS
    async_copy: bool = False  # from global to shared memory
    mma: bool = False  # tensor cores that a warp drives
    wgmma: bool = False  # tensor cores that a warpgroup drives, and TMA to feed them
    compute_capability: int = 0  # times ten, if it runs PTX
    shuffles: bool = True  # without them, a warp's threads swap values through shared memory
    float64: bool = True  # without it, a float64 is only moved, or converted to and from f32
    lane_stores: bool = True  # a store to one lane of a vector in memory leaves the others alone
    signals: bool = False  # blocks start in order, and one may wait for a word from an earlier one
    atomics: bool = False  # many threads may add to one integer of 32 or 64 bits


def _nvidia(number: int, wgmma: bool = False) -> Capabilities:
    since_ampere = {"async_copy": number >= 80, "mma": number >= 80}
    always = {"launch_bounds": True, "fast_exp": True, "signals": True, "atomics": True}
    return Capabilities(**always, **since_ampere, wgmma=wgmma, compute_capability=number)


_CPU = Capabilities(serial=True, unrolling=False, unaligned_vectors=True, library_matmul=True)
_BY_ARCH = {f"sm_{n}{suffix}": _nvidia(n) for n in range(70, 130) for suffix in ("", "a", "f")}
_BY_ARCH["sm_90a"] = _nvidia(90, wgmma=True)


class Rates(NamedTuple):
    """What an SM does in one cycle, and two delays, for the model that picks a `wgmma` tile."""

    products: int = 2048  # of 16-bit floats
    instructions: int = 128
    from_cache: int = 56  # bytes, from L2
    from_memory: int = 14  # bytes, when all SMs ask
    from_idle_memory: int = 20  # when few do
    stored_by_tma: int = 48  # bytes of results
    stored_by_threads: int = 12  # bytes of partial sums, a sector at a time
    tile_cycles: int = 700  # to drain the tensor cores and fill them again
    launch_cycles: float = 5000 / 132  # for each SM


@dataclass(frozen=True)
class Target:
    """The default numbers are an H100's."""

    arch: str = "sm_90a"
    processors: int = 132  # SMs, or cores
    warp: int = 32  # threads that access memory together, and can shuffle values
    resident_threads: int = 2048  # per SM
    shared_bytes: int = 227 * KB  # the most that one block may have
    max_cluster: int = 16  # blocks that can write each other's shared memory
    cache_bytes: int = 50_000_000
    bandwidth: float = 3.0e12  # bytes per second, read plus written, of a plain copy
    tensor_flops: float = 7.0e14  # sustained, on 16-bit floats

    # The widest access. A warp that uses it moves four whole cache lines at once.
    vector_bytes: int = 16
    # Small blocks share an SM, so that one loads while another reduces or drains.
    threads: int = 256
    max_threads: int = 512
    # Loads that a thread issues before it uses the first, to cover the latency of memory.
    loads_in_flight: int = 4
    # Elements of a row that a thread can hold as f32 and still leave an SM 32 warps.
    register_elements: int = 32
    # A block's share of a row in shared memory: three such blocks fit on an SM, and a larger
    # cluster of smaller ones waits longer for its slowest block.
    row_shared_bytes: int = 70 * KB
    # Below this width, the ragged ends of an unaligned row are too large a part of it to peel.
    short_row: int = 128
    # The most terms that one accumulator adds in a row, which bounds rounding error.
    serial_terms: int = 4096
    # Steps of a matmul's main loop that take as long as partial sums and a second launch.
    split_steps: int = 16
    # Whether float32 is summed in float64, as a CPU's few threads each add very many terms.
    wide_sums: bool = False

    # What else a launch may not pass.
    max_block: int = 1024  # threads
    max_grid: int = 2**31 - 1  # blocks
    parameter_bytes: int = 4 * KB
    spare_shared_bytes: int = 0  # beyond `shared_bytes`, where schedulers are to plan for less
    max_blocks_per_sm: int = 16
    portable_cluster: int = 8  # larger clusters leave more SMs of a GPU's partitions unused
    register_file: int = 1 << 16  # per SM
    reserved_shared_bytes: int = KB  # of an SM's, which the driver takes for each block

    bytes_in_flight: int = 32  # per thread: with every SM full, they cover the latency of memory
    sm_flops: float = 128 * 2 * 1.75e9  # without tensor cores: 128 FMAs per cycle
    rates: Rates = Rates()
    capabilities: Capabilities | None = None  # left out, a CPU's if `warp` is 1, or else by `arch`
    max_buffers: int = 2**31 - 1  # that one launch may take
    is_nominal: bool = False  # whether its size and its speeds are a guess

    @cached_property
    def has(self) -> Capabilities:
        usual = _CPU if self.warp == 1 else _BY_ARCH.get(self.arch, Capabilities())
        return self.capabilities or usual

    # Emitters may read these two. The compiler asks for the capability that it needs.
    is_gpu = property(lambda self: not self.has.serial)
    capability = property(lambda self: self.has.compute_capability)

    @property
    def max_shared_bytes(self) -> int:
        return self.shared_bytes + self.spare_shared_bytes

    @property
    def wave(self) -> int:
        """How many threads run at once."""
        return self.processors * self.resident_threads

    @property
    def instructions_per_byte(self) -> float:
        """How many all threads together can run while memory moves one."""
        return self.processors * self.sm_flops / 2 / self.bandwidth

    @property
    def on_chip_bytes(self) -> int:
        """The longest row that a cluster keeps in shared memory."""
        halves = self.max_cluster * self.shared_bytes // 2  # so that an SM's other block can load
        return halves * 10 // 11  # a margin, for the all-reduce's scratch among other things

    @property
    def column_results(self) -> int:
        """How many running column sums the threads that share a row can hold."""
        return self.max_threads * self.register_elements * min(2 * self.max_cluster, 8)


def _gpu(
    arch: str, sms: int, threads: int, shared: int, cluster: int, cache: int, **more: float
) -> Target:
    return Target(arch, sms, 32, threads, shared * KB, cluster, cache * 10**6, **more)  # type: ignore[arg-type]


# One well-known card per architecture, for planning without a GPU.
_GPUS = (
    _gpu("sm_75", 40, 1024, 64, 1, 4, bandwidth=2.7e11, tensor_flops=4e13),
    _gpu("sm_80", 108, 2048, 163, 1, 40, bandwidth=1.7e12, tensor_flops=2.6e14),
    _gpu("sm_86", 82, 1536, 99, 1, 6, bandwidth=8.4e11, tensor_flops=7e13),
    _gpu("sm_89", 128, 1536, 99, 1, 72, bandwidth=9.2e11, tensor_flops=1.6e14),
    _gpu("sm_90", 132, 2048, 227, 16, 50),
    _gpu("sm_90a", 132, 2048, 227, 16, 50),
    _gpu("sm_100", 148, 2048, 227, 16, 126, bandwidth=6.5e12),
    _gpu("sm_120", 170, 1536, 99, 8, 96, bandwidth=1.5e12, tensor_flops=2e14),
)
GPUS = {target.arch: target for target in _GPUS}
H100 = GPUS["sm_90a"]

# A GPU so small that arrays of a few thousand elements reach every path. Its kernels are real.
TINY = replace(
    H100,
    processors=2,
    resident_threads=128,
    shared_bytes=6 * KB,
    spare_shared_bytes=H100.shared_bytes - 6 * KB,
    max_cluster=2,
    cache_bytes=1024,
    threads=64,
    max_threads=64,
    loads_in_flight=2,
    register_elements=8,
    row_shared_bytes=2 * KB,
    short_row=32,
    serial_terms=16,
    split_steps=2,
)


def host(cores: int) -> Target:
    """A CPU is a GPU with one thread per block, wide vectors and no shared memory."""
    return Target(
        arch="cpu",
        processors=cores,
        warp=1,
        resident_threads=1,
        shared_bytes=0,
        max_cluster=1,
        cache_bytes=1024 * KB,
        bandwidth=1e10 * cores,
        tensor_flops=5e10 * cores,
        sm_flops=5e10,
        vector_bytes=64,
        threads=1,
        max_threads=1,
        loads_in_flight=1,
        register_elements=8192,  # on the stack
        row_shared_bytes=0,
        short_row=16,
        wide_sums=True,
        parameter_bytes=64 * KB,
    )


def named(arch: str) -> Target:
    if arch not in GPUS:
        hint = f"choose one of {', '.join(GPUS)}, cpu or webgpu"
        raise ArgumentError(f"unknown arch {arch!r}", hint=hint)
    return GPUS[arch]
