"""Whether a device can run an exported file."""

from pathlib import Path
from typing import Any

from refuse import driver
from refuse.errors import DeviceError
from refuse.kernel.target import named
from refuse.runtime.devices import gpu_of
from refuse.runtime.executable import Executable
from refuse.runtime.exported.archive import trusting


def processor() -> dict[str, Any]:
    """This machine's CPU, for which the `cpu` back end compiles."""
    from refuse.llvm import native  # a file for a GPU never comes here

    llvm = native.binding()
    features = sorted(name for name, has in llvm.get_host_cpu_features().items() if has)
    return {"triple": llvm.get_process_triple(), "features": features}


def kind_of(arch: str) -> str:
    """The devices that run an architecture's code."""
    return arch if arch in ("cpu", "webgpu") else "cuda"


def check_device(path: Path, manifest: dict[str, Any], device: str) -> None:
    arch = manifest["arch"]
    if device.partition(":")[0] != kind_of(arch):
        hint = f'load it for the device "{kind_of(arch)}", or export it for another arch'
        raise DeviceError(f"{path} was exported for {arch}, and cannot run on {device}", hint=hint)
    if arch == "cpu":
        _check_processor(path, manifest)
    elif arch != "webgpu":  # whose files keep to the limits that every device has
        _check_gpu(path, arch, device)


def _check_gpu(path: Path, arch: str, device: str) -> None:
    try:
        gpu = gpu_of(device)
    except DeviceError as error:
        message = f"{path} was exported for {arch}, and {error.message}"
        raise DeviceError(message, hint='export it with arch="cpu" to run without a GPU') from None
    with trusting(path):
        needed = named(arch).has.compute_capability
    assert gpu is not None
    is_exact = arch.endswith("a")  # such PTX is for one architecture alone
    if gpu.capability < needed or (is_exact and gpu.capability != needed):
        raise DeviceError(
            f"{path} was exported for {arch}, and the {gpu.name} is sm_{gpu.capability}",
            hint="export it for this card, or for an older architecture",
        )


def _check_processor(path: Path, manifest: dict[str, Any]) -> None:
    own, hint = processor(), "export it on this kind of machine"
    with trusting(path):
        triple, features = manifest["processor"]["triple"], set(manifest["processor"]["features"])
    if triple != own["triple"]:
        raise DeviceError(f"{path} is for {triple}, and this is {own['triple']}", hint=hint)
    if missing := ", ".join(sorted(features - set(own["features"]))):
        raise DeviceError(f"{path} is for a CPU with {missing}, which this one lacks", hint=hint)


def check_kernels(path: Path, executable: Executable, device: str) -> None:
    """A newer card may have less shared memory, and a part of a card smaller clusters."""
    gpu = gpu_of(device)
    if gpu is None:
        return
    for kernel in (launch.sizes for launch in executable.launches):
        needs = ""
        if kernel.shared_bytes > gpu.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"):
            needs = f"{kernel.shared_bytes:,} B of shared memory"
        elif kernel.cluster > driver.PORTABLE_CLUSTER and kernel.cluster > gpu.largest_cluster():
            needs = f"clusters of {kernel.cluster} blocks"
        if needs:
            message = f"at these sizes {path} needs {needs}, which the {gpu.name} lacks"
            raise DeviceError(message, hint="export it for this card's architecture")
