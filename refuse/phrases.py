"""Wording that reasons and reports share."""

from refuse import sizes as sz


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if sz.same(count, 1) else f"{count:,} {noun}s"
