"""When the last pass of a norm should be a pointwise kernel of its own.

A row that does not fit on chip is read again either way, so the cut costs only a launch.
"""

from collections.abc import Collection

from refuse import sizes as sz
from refuse.fusion.buffers import Bindings
from refuse.fusion.placement import IterationSpace, Refusal, Role, ScheduledStage
from refuse.fusion.stages import footprint
from refuse.index import step_of
from refuse.ir import Node
from refuse.kernel.target import LINE, SECTOR, Target

SPLIT_BYTES = 8 << 20  # of an outer norm, which then takes several launches in any case


def check_last_pass(
    space: IterationSpace, results: Collection[Node], bindings: Bindings, target: Target
) -> None:
    width = sz.estimate(space.col.extent)
    if target.has.serial or width * LINE <= target.on_chip_bytes:
        return
    for member in space.members.values():
        roles = {each.role for each in _makers(space, member)}
        if member.role is not Role.ELEMENT or Role.ROW not in roles or member.node not in results:
            continue
        size = member.node.dtype.itemsize
        address = bindings[member.node].address(member.result.index)
        pitch = step_of(address, space.col) * size
        # Blocks that stream down columns drift apart, so they should not share what they store.
        if roles == {Role.ROW} and step_of(address, space.row) == 1 and pitch % SECTOR:
            raise Refusal(f"strips of rows of {pitch:,} B would be stored in parts of sectors")
        if step_of(address, space.row) == 1 and footprint(member.node) > SPLIT_BYTES:
            raise Refusal("blocks share these columns, and a last pass would load short vectors")
        # What has columns of its own, such as a chain's sums, makes no pass over the row.
        is_pass = Role.ELEMENT in roles and member.col == space.col
        if is_pass and sz.least(space.col.extent) * size > target.on_chip_bytes:
            again, apart = _bytes_read_again(space, member), _bytes_apart(space, member, results)
            if 8 * apart < 7 * again:
                raise Refusal(f"a last pass would read {again:,} B again, and a kernel {apart:,} B")


def _makers(space: IterationSpace, member: ScheduledStage) -> list[ScheduledStage]:
    return [space.members[x.node] for x in member.stage.reads if x.node in space.members]


def _bytes_read_again(space: IterationSpace, member: ScheduledStage) -> int:
    """A pass computes anew the elements that an earlier one has made."""
    seen, stack = set[Node](), [member]
    while stack:
        fresh = {read.node for read in stack.pop().stage.reads} - seen
        inside = (space.members[node] for node in fresh if node in space.members)
        stack += (each for each in inside if each.role is Role.ELEMENT)
        seen |= fresh
    return sum(footprint(node) for node in seen if node not in space.members)


def _bytes_apart(space: IterationSpace, member: ScheduledStage, results: Collection[Node]) -> int:
    operands = {read.node for read in member.stage.reads}
    stored = (node for node in operands if node in space.members and node not in results)
    return sum(map(footprint, (*operands, *stored)))
