"""Running an executable on users' arrays: choosing the device, and moving only what must move."""

import hashlib
import sys
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from numpy.typing import NDArray

from refuse import driver
from refuse.errors import ArgumentError
from refuse.runtime import arrays
from refuse.runtime.arrays import CUPY, NUMPY, OURS, Library, library_of, resident
from refuse.runtime.arrays.base import UNKNOWN, BorrowedPointer, on_host
from refuse.runtime.arrays.device import dense_copy, kept_for_a_graph, upload
from refuse.runtime.arrays.mirror import Mirror
from refuse.runtime.arrays.overlap import Overlaps
from refuse.runtime.devices import memory_of
from refuse.runtime.executable import Executable
from refuse.runtime.program import Program
from refuse.runtime.resizing import changed
from refuse.sizes.formulas import Values

Arrays = Sequence[Any]  # of any libraries


def choose_device(asked: str | None, given: Arrays, names: Sequence[str]) -> str:
    """Where the arrays live, unless the user has asked. Host arrays go to a GPU only if asked."""
    first_on: dict[str, str] = {}  # the name of each device's first array
    for array, name in zip(given, names, strict=True):
        first_on.setdefault(arrays.info_of(array).device, name)
    gpus = sorted(set(first_on) - {"cpu"})
    if len(gpus) > 1 or (len(first_on) > 1 and asked is None):
        first, second = [*gpus, "cpu"][:2]
        message = f"{first_on[first]} is on {first} and {first_on[second]} is on {second}"
        raise ArgumentError(message, hint="move the arrays to one device")
    if asked is None or (asked == "cuda" and all(x.startswith("cuda") for x in gpus)):
        without_gpu_arrays = "cpu" if asked is None else "cuda:0"
        return gpus[0] if gpus else without_gpu_arrays
    if gpus and gpus[0] != asked:
        message = f"{first_on[gpus[0]]} is on {gpus[0]}, and device={asked!r} was asked for"
        raise ArgumentError(message, hint="move the array, or leave out device=")
    return asked


_constants: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_in_graphs: dict[int, Any] = {}  # mirrors that a CUDA graph points at, which we cannot see go


def content_key(array: NDArray[Any]) -> Any:
    return array.shape, array.dtype, hashlib.sha256(array.ravel().view("u1").data).digest()


def as_constant(array: NDArray[Any], device: str) -> Any:
    """A captured array on the device. All plans that capture the same values share one copy."""
    key = device, content_key(array)
    found = _constants.get(key)
    if found is None:
        found = array
        if device.startswith("cuda"):
            found = dense_copy(array, device)
            found._lend()  # any library's stream may read it
        elif memory_of(device) is not None:
            found = resident.dense_copy(array, device)
        _constants[key] = found
    return found


class Call:
    """A program, for arrays of the same libraries and devices as the `examples`.

    The last `held` of those are no arguments, but attributes of the user's objects.
    """

    def __init__(
        self,
        executable: Executable,
        device: str,
        examples: Arrays,
        constants: Arrays = (),
        held: int = 0,
    ) -> None:
        self.device = device
        inputs, on_cuda = executable.inputs, device.startswith("cuda")
        on_gpu = on_cuda or memory_of(device) is not None
        self.ours, self.upload = (OURS, upload) if on_cuda else (resident.RESIDENT, resident.upload)
        self.names = [x.name or "an array" for x in inputs]
        self.libraries = libraries = list(map(library_of, examples))
        self.info = [lib.info(array) for lib, array in zip(libraries, examples, strict=True)]
        for library, array, name in zip(libraries, examples, self.names, strict=False):
            library.check_argument(array, name)

        self.uploaded = {k for k, x in enumerate(self.info) if on_gpu and x.device == "cpu"}
        in_place = {k: lib for k, lib in enumerate(libraries) if k not in self.uploaded}
        # Results are of the first array's library, unless some arrays are on the GPU and it is not.
        # Attributes count for that only in a call that has no other arrays.
        arguments = len(examples) - held
        leading = [lib for k, lib in in_place.items() if k < arguments or arguments == 0]
        self.kind = next(iter(leading or libraries), NUMPY)  # the library of the results
        self.downloads = on_gpu and not leading
        owner = self.ours if self.downloads else self.kind
        self.program = Program(executable, device, owner, constants)
        self.gpu, self.stream = self.program.gpu, owner.stream
        # Our own arrays have no current stream, so they join whichever capture is under way.
        self.follows_captures = on_cuda and (owner is OURS or owner.lends)
        self.others = set(in_place.values())  # the libraries whose streams we must order ours with
        if self.uploaded:
            self.others.add(self.ours)
        self.others.discard(owner)

        self.mutated = {k for k, x in enumerate(inputs) if x.kind == "updated"}
        self.mirrored = {k for k in self.uploaded - self.mutated if k >= arguments}
        self.overlaps = Overlaps(self.info, self.mutated)
        self.adopts = self.downloads or self.kind.lends  # the results, from our arrays
        self.is_mixed = bool(self.others or self.uploaded or self.adopts)
        self.is_plain = not (self.is_mixed or self.mutated)

    def resized(self, values: Values, given: Arrays) -> "Call":
        """The call of a variant, for these arrays."""
        new = changed(self, program=self.program.resized(values))
        if self.mutated or self.uploaded:
            new.info = [lib.info(array) for lib, array in zip(self.libraries, given, strict=True)]
            new.overlaps = Overlaps(new.info, self.mutated)
        return new

    def run(self, given: Arrays, addresses: list[int], scalars: Sequence[Any]) -> list[Any]:
        """Returns the fresh outputs."""
        gpu, stream, capturing = self.gpu, 0, 0
        if gpu:
            gpu.check_indices()
            stream = self.stream(gpu.ordinal)
            if self.follows_captures:
                capturing = _capturing_stream(gpu, addresses)
        if self.is_plain and not capturing:
            return self.program.run(addresses, scalars, stream)

        if self.mutated:
            self._check_mutation(given, addresses)
        if capturing:
            with kept_for_a_graph():
                results = self._capture(given, addresses, scalars, capturing)
        elif gpu and self.is_mixed and stream and gpu.is_capturing(stream):
            results = self._capture(given, addresses, scalars, stream)
        elif self.is_mixed:
            results = self._run_with_copies(given, addresses, scalars, stream)
        else:
            results = self.program.run(addresses, scalars, stream)
        for k in self.mutated:
            self.libraries[k].mutated(given[k])
        if self.downloads:
            results = list(map(self.ours.host_copy, results))
        return list(map(self.kind.adopt, results)) if self.adopts else results

    def _capture(
        self, given: Arrays, addresses: list[int], scalars: Sequence[Any], stream: int
    ) -> list[Any]:
        """Launch into a CUDA graph. Whoever replays it must order it with other streams."""
        copies = {k: self._mirror(k, given).current(addresses[k]) for k in self.mirrored}
        on_cpu = [k for k in sorted(self.uploaded) if copies.get(k) is None]
        if on_cpu or self.downloads:
            name = self.names[on_cpu[0]] if on_cpu else "the result"
            message = f"{name} is on the CPU, and a CUDA graph would not see it change"
            raise ArgumentError(message, hint="move it to the GPU before the capture")
        places = list(addresses)
        for k, copy in copies.items():
            places[k] = _in_graphs.setdefault(id(copy), copy)._address
        return self.program.run(places, scalars, stream)

    def _mirror(self, k: int, given: Arrays) -> Mirror:
        return Mirror.of(given[k], self.info[k], self.device)

    def _run_with_copies(
        self, given: Arrays, addresses: list[int], scalars: Sequence[Any], stream: int
    ) -> list[Any]:
        """Arrays on the host go to the device, and back if they are written into."""
        places, copies = list(addresses), {}
        for k in self.uploaded:
            planned = self.program.executable.buffers[k]
            misalignment = planned.misalignment * planned.dtype.itemsize
            send = partial(self.upload, self.info[k], addresses[k], self.device, misalignment)
            if k in self.mirrored:
                copies[k] = self._mirror(k, given).updated(addresses[k], send)
            else:
                copies[k] = send()
            places[k] = copies[k]._address
        if self.gpu:
            results = self._run_between_streams(self.gpu, places, scalars, stream)
        else:
            results = self.program.run(places, scalars, stream)
        for k in self.mutated & self.uploaded:
            on_host(self.info[k], addresses[k])[...] = copies[k].numpy()
        return results

    def _run_between_streams(
        self, gpu: driver.Device, places: list[int], scalars: Sequence[Any], stream: int
    ) -> list[Any]:
        """Run after the work of every library that has an argument, and before its later work."""
        streams = {library.stream(gpu.ordinal) for library in self.others}
        for other in streams:
            gpu.order(other, stream)
        results = self.program.run(places, scalars, stream)
        for other in streams:
            gpu.order(stream, other)
        if borrowed := [address for address in places if isinstance(address, BorrowedPointer)]:
            _give_back(gpu, borrowed, stream)
        return results

    def _check_mutation(self, given: Arrays, addresses: list[int]) -> None:
        for k in self.mutated:
            if not self.libraries[k].is_writable(given[k]):
                message = f"cannot write into {self.names[k]}, which is read-only or unaligned"
                raise ArgumentError(message, hint="pass a writable array, or return a new one")
        for first, second in self.overlaps.among(addresses):
            raise ArgumentError(
                f"{self.names[first]} and {self.names[second]} overlap in memory, "
                "and the function writes into one",
                hint="pass a copy of one of them",
            )


def _give_back(gpu: driver.Device, borrowed: list[BorrowedPointer], stream: int) -> None:
    """Keep the lenders from writing to their arrays, or reusing them, until our kernels finish."""
    theirs = {pointer.stream for pointer in borrowed if pointer.stream is not None}
    if UNKNOWN in theirs:
        gpu.run("cuStreamSynchronize", stream)
        return
    for other in theirs:
        gpu.order(stream, other)
    gpu.keep(borrowed, stream)


def _capturing_stream(gpu: driver.Device, addresses: Sequence[int]) -> int:
    """The one that captures a graph, of the streams that arguments name or libraries use; or 0."""
    streams = [x.stream for x in addresses if type(x) is BorrowedPointer and x.stream != UNKNOWN]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(cast(Library, arrays.by_type(torch.Tensor)).stream(gpu.ordinal))
    if "cupy" in sys.modules:
        streams.append(CUPY.stream(gpu.ordinal))
    for stream in streams:
        if stream and gpu.is_capturing(stream):
            return stream
    return 0
