"""What schedulers hand to back ends: the kernel IR, a device's limits, and the emitter protocol."""

from refuse.kernel.emitter import DeviceMemory, Emitter
from refuse.kernel.statements import Buffer, Kernel
from refuse.kernel.target import TINY, Capabilities, Target

__all__ = ["TINY", "Buffer", "Capabilities", "DeviceMemory", "Emitter", "Kernel", "Target"]
