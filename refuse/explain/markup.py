"""Writing HTML and SVG so that a user's text can only ever be text."""

import html
from collections.abc import Iterable
from importlib import resources
from typing import TypeAlias

COLOURS = 8  # the classes c0 to c7 of picture.css
CHARACTER = 7.25  # the width of one, in the pictures' 12px monospace


class Markup(str):
    """Text that is markup already. `tag` escapes every other string."""


Content: TypeAlias = "str | None | Iterable[Content]"


def joined(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(html.escape(content, quote=False))
    return Markup("".join(map(joined, content or ())))


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`tag("p.note", "hello", aria_label="x")` is `<p aria-label="x" class="note">hello</p>`."""
    name, *classes = name.split(".")
    if any(classes):
        attributes["class"] = " ".join(filter(None, classes))
    texts = {key: f"{x:g}" if isinstance(x, float) else str(x) for key, x in attributes.items()}
    pairs = "".join(f' {key.replace("_", "-")}="{html.escape(x)}"' for key, x in texts.items())
    if name in ("meta", "base", "rect", "circle", "path") and not content:
        return Markup(f"<{name}{pairs}/>")
    return Markup(f"<{name}{pairs}>{joined(content)}</{name}>")


def svg(width: float, height: float, label: str, *content: Content) -> Markup:
    size = {"width": round(width), "height": round(height)}
    box = "0 0 {width} {height}".format(**size)
    return tag("svg", *content, viewBox=box, role="img", aria_label=label, **size)


def style(name: str) -> Markup:
    return tag("style", Markup(resources.files(__package__).joinpath(name).read_text("utf-8")))


def colour(number: int) -> str:
    return f"c{number % COLOURS}"


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
