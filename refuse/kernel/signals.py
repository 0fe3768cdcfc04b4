"""The statements of kernel IR by which a block tells later blocks of its launch what it has found.

A signal is a uint64 that an earlier launch has set to 0. It is sent once, in one piece, and is then
not 0. Blocks start in order, so one that waits only for earlier ones cannot wait for ever.
"""

from dataclasses import dataclass

from refuse.kernel.statements import Buffer, Statement, Value


@dataclass(eq=False, slots=True)
class Send(Statement):
    buffer: Buffer
    index: Value
    value: Value
    mask: Value | None


@dataclass(eq=False, slots=True)
class Receive(Statement):
    """result = buffer[index], once that is sent. Where `mask` fails it is unspecified."""

    result: Value
    buffer: Buffer
    index: Value
    mask: Value | None
