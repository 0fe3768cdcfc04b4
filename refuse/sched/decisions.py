"""What a scheduler decides. One call to `decide` gives explaining, forcing and autotuning."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from refuse import sizes as sz
from refuse.errors import ArgumentError

T = TypeVar("T")

Choices = Mapping[str, Any]
"""Values to put in place of decisions, by topic."""

# Among choices, it asks for none of the schedules that leave fewer topics to force.
PLAIN = "a plain plan"

# Older names of topics, which `force` takes too.
ALIASES = {
    "team": "threads per row",
    "abreast": "rows per block",
    "row home": "memory space",
    "steps": "unroll",
    "splits": "split k",
}


def topic_of(name: str) -> str:
    return ALIASES.get(name, name)


class Decision(NamedTuple):
    topic: str
    value: Any
    reason: str
    others: tuple[Any, ...] = ()  # what else `force` would take, the nearest first


@dataclass(frozen=True)
class Config:
    """What a scheduler's `choose` returns: all that its `build` reads, and the reasons."""

    decisions: tuple[Decision, ...] = field(default=(), kw_only=True)

    @property
    def sections(self) -> tuple[tuple[Decision, ...], ...]:
        """The kernel's own decisions, and then those of each iteration space that has some."""
        return (self.decisions,)


@dataclass
class Chooser:
    """Records the decisions for one segment."""

    forced: Choices
    reasons: Mapping[str, str] = field(default_factory=dict)  # for what we forced, not the user
    _made: list[Decision] = field(default_factory=list)

    def decide(
        self, topic: str, value: T, reason: str, options: Iterable[T] = (), limit: str = ""
    ) -> T:
        """Record a choice. The user or the autotuner may take another of the `options` instead.

        `limit` says why there are no more options than these.
        """
        legal = list(dict.fromkeys([value, *options]))
        name = next((x for x in self.forced if topic_of(x) == topic), topic)
        forced = self.forced.get(name, value)
        if forced not in legal or isinstance(forced, bool) != isinstance(value, bool):
            hint = f"here it can be {', '.join(map(repr, sorted(legal, key=_in_order)))}"
            raise ArgumentError(f"cannot force {name} to {forced!r}: {limit or reason}", hint=hint)
        if forced != value:
            reason = f"it was forced; left alone it is {value}, as {reason}"
            value = legal[legal.index(forced)]
        legal.remove(value)
        if isinstance(value, int) and not any(map(sz.varies, [value, *legal])) and value > 0:
            legal.sort(key=lambda other: max(other / value, value / (other or 1)))  # type: ignore[operator]
        self._made.append(Decision(topic, value, self.reasons.get(topic, reason), tuple(legal)))
        return value

    def asked(self, topic: str) -> Any:
        """The value that is forced, or None."""
        return next((value for name, value in self.forced.items() if topic_of(name) == topic), None)

    def take(self) -> tuple[Decision, ...]:
        """The decisions that were made since the last configuration."""
        made, self._made = self._made, []
        return tuple(made)


def _in_order(option: Any) -> int:
    """Numbers rise. Other options stay as they are, with the best first."""
    return sz.estimate(option) if isinstance(option, int) else 0
