"""A device's limits, as data. Schedulers take every threshold from here."""

from dataclasses import dataclass, replace

from refuse.errors import ArgumentError

KB = 1024
SECTOR = 32  # bytes: the least that a GPU's memory reads or writes


@dataclass(frozen=True)
class Target:
    """The defaults describe an H100."""

    arch: str = "sm_90a"
    processors: int = 132  # SMs, or cores
    warp: int = 32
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

    @property
    def is_gpu(self) -> bool:
        return self.warp > 1

    @property
    def capability(self) -> int:
        """The compute capability times ten, or 0 for a CPU."""
        return int(self.arch[3:].rstrip("af")) if self.is_gpu else 0

    @property
    def max_shared_bytes(self) -> int:
        return self.shared_bytes + self.spare_shared_bytes

    @property
    def wave(self) -> int:
        """How many threads run at once."""
        return self.processors * self.resident_threads

    @property
    def on_chip_bytes(self) -> int:
        """The longest row that a cluster keeps. Two blocks share an SM, so that one can load."""
        return self.max_cluster * self.shared_bytes * 15 // 33

    @property
    def column_results(self) -> int:
        """How many running column sums the threads that share a row can hold."""
        return self.max_threads * self.register_elements * min(2 * self.max_cluster, 8)


def _gpu(arch: str, sms: int, threads: int, shared: int, cache: int, **more: float) -> Target:
    cluster = {"sm_90": 16, "sm_10": 16, "sm_12": 8}.get(arch[:5], 1)
    return Target(arch, sms, 32, threads, shared * KB, cluster, cache * 10**6, **more)  # type: ignore[arg-type]


# One well-known card per architecture, for planning without a GPU.
_GPUS = (
    _gpu("sm_75", 40, 1024, 64, 4, bandwidth=2.7e11, tensor_flops=4e13),
    _gpu("sm_80", 108, 2048, 163, 40, bandwidth=1.7e12, tensor_flops=2.6e14),
    _gpu("sm_86", 82, 1536, 99, 6, bandwidth=8.4e11, tensor_flops=7e13),
    _gpu("sm_89", 128, 1536, 99, 72, bandwidth=9.2e11, tensor_flops=1.6e14),
    _gpu("sm_90", 132, 2048, 227, 50),
    _gpu("sm_90a", 132, 2048, 227, 50),
    _gpu("sm_100", 148, 2048, 227, 126, bandwidth=6.5e12),
    _gpu("sm_120", 170, 1536, 99, 96, bandwidth=1.5e12, tensor_flops=2e14),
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
        raise ArgumentError(f"unknown arch {arch!r}", hint=f"choose one of {', '.join(GPUS)}")
    return GPUS[arch]
