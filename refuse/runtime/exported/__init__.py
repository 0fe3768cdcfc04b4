"""`load`: running an exported function. It needs none of the compiler."""

import json
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refuse.errors import ArgumentError, DTypeError, ShapeError
from refuse.runtime import devices
from refuse.runtime.arguments import Arguments
from refuse.runtime.arrays import info_of
from refuse.runtime.call import Call, as_constant, choose_device
from refuse.runtime.executable import Code
from refuse.runtime.exported import archive, records
from refuse.runtime.exported.hardware import check_device, check_kernels, kind_of
from refuse.runtime.exported.literals import DTYPES
from refuse.runtime.exported.parameters import Order, Parameters
from refuse.runtime.function import Function
from refuse.runtime.lru import LRUCache
from refuse.sizes.tree import Leaf

MAX_CALLS = 512  # that are kept ready; an older one has its sizes worked out again


def load(path: str | os.PathLike[str], device: str | None = None) -> "Exported":
    """The function that `export` has written. It runs where its arrays live, or on `device`.

    The file holds machine code, so load only one that you would run as a program.
    """
    devices.check_name(device)
    return Exported(as_path(path), None if device is None else str(device))


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"the first argument must be a path, not a {type(path).__name__}")
    return Path(path)


class _Ready(NamedTuple):
    function: Function
    specialized: Sequence[tuple[int, float]]
    order: Order | None  # unless the call's is the file's


class _Family(NamedTuple):
    """Calls that differ only in their sizes."""

    device: str
    order: Order | None
    variants: dict[Leaf, _Ready]


class Exported:
    """A function from a file. Each variant is made ready when a call first needs it."""

    def __init__(self, path: Path, device: str | None) -> None:
        self._path, self._device = path, device
        self._manifest, self._members = manifest, members = archive.read(path)
        with archive.trusting(path):
            self.__name__, self._arch = manifest["name"], str(manifest["arch"])
            self._parameters = Parameters(manifest)
            self._tree = records.read_tree(manifest["tree"], len(manifest["dims"]))
            self._codes = [
                Code(records.read_kernel(x), members[x["file"]]) for x in manifest["kernels"]
            ]
            self._constants = [
                archive.from_npy(members[x["file"]], x["shape"], DTYPES[x["dtype"]])
                for x in manifest["constants"]
            ]
            variants = {node["variant"] for node in manifest["tree"] if "variant" in node}
            if missing := variants - members.keys():
                raise KeyError(min(missing))
        self._placed: dict[tuple[int, str], Any] = {}
        self._calls: LRUCache[_Ready] = LRUCache(MAX_CALLS)
        self._families: LRUCache[_Family] = LRUCache(MAX_CALLS)
        if device or self._arch == "cpu":
            check_device(path, manifest, choose_device(device, [], []))

    def __repr__(self) -> str:
        dims = "".join(f", {dim.name} {dim.range}" for dim in self._parameters.template.dims)
        return f"<{self.__name__}({', '.join(self._parameters.arguments)}) for {self._arch}{dims}>"

    def __reduce__(self) -> Any:
        return load, (self._path.absolute(), self._device)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = Arguments(args, kwargs)
        key = tuple(given.key)
        try:
            ready = self._calls.get(key)
        except TypeError:
            self._parameters.bind(args, kwargs)  # which says what cannot be hashed
            raise
        if ready is None:
            ready = self._calls.put(key, self._prepare(given, args, kwargs))
        elif ready.order:
            given.reorder(*ready.order)
        for position, value in ready.specialized:
            if given.bits([position]) != (struct.pack("d", value),):
                raise ArgumentError(
                    f"{self._parameters.floats[position]} must be {value!r}, as {self.__name__} "
                    f"read its value when it was exported, and is {given.floats[position]!r}",
                    hint="compute with it, and do not branch on it or use it as an exponent",
                )
        return ready.function.run(given)

    def _prepare(self, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Ready:
        key, _, numbers = given.geometry()
        family = self._families.get(key)
        if family is None:
            family = self._families.put(key, self._new_family(given, args, kwargs))
        if family.order:
            given.reorder(*family.order)
            numbers = given.geometry().numbers
        values = self._parameters.dims(numbers)
        leaf = self._tree.find(values)
        assert leaf is not None, "every size in range has a leaf"
        if leaf not in family.variants:
            if "error" in leaf.variant:
                sizes = self._parameters.describe(values)
                raise ShapeError(f"{self.__name__} fails for {sizes}: {leaf.variant['error']}")
            family.variants[leaf] = self._load(leaf.variant["variant"], family, given)
        function, specialized, order = family.variants[leaf]
        return _Ready(function.resized(values, given.arrays), specialized, order)

    def _new_family(self, given: Arguments, args: Sequence[Any], kwargs: dict[str, Any]) -> _Family:
        """Check all that the calls of a family have in common."""
        parameters = self._parameters
        order = parameters.bind(args, kwargs)
        arrays = [given.arrays[k] for k in order.arrays]
        on_gpu = [info_of(array).device != "cpu" for array in arrays]
        usual = None if self._arch == "cpu" or any(on_gpu) else kind_of(self._arch)
        device = choose_device(self._device or usual, arrays, parameters.names)
        check_device(self._path, self._manifest, device)
        for record, k, is_resident in zip(parameters.arrays, order.arrays, on_gpu, strict=True):
            size, offset = DTYPES[record["dtype"]].itemsize, given.addresses[k] % 16
            if offset % size or (is_resident and offset != record["misalignment"] * size):
                raise ArgumentError(
                    f"{record['name']} starts {offset} B past a multiple of 16, and the kernels "
                    f"were made for {record['misalignment'] * size} B",
                    hint="pass a copy of it",
                )
        is_in_order = all(each == sorted(each) for each in order)
        return _Family(device, None if is_in_order else order, {})

    def _load(self, member: str, family: _Family, given: Arguments) -> _Ready:
        device = family.device
        with archive.trusting(self._path):
            stored = records.read_variant(
                json.loads(self._members[member]), self._arch, self._codes
            )
            arrays = {k: self._constants[k] for k in stored.constants}
        check_kernels(self._path, stored.executable, device)
        for k, array in arrays.items():
            if (k, device) not in self._placed:
                self._placed[k, device] = array if device == "cpu" else as_constant(array, device)
        constants = [self._placed[k, device] for k in stored.constants]
        call = Call(stored.executable, device, given.arrays, constants)
        return _Ready(Function(call, stored.convention), stored.specialized, family.order)
