"""Export group norm for a browser, beside a page that runs it.

    python examples/browser/build.py site/group-norm
    python -m http.server --bind localhost --directory site/group-norm
"""

import shutil
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

import refuse
from refuse import Dim, Spec, nn

CHANNELS, GROUPS = 64, 8  # as the page has them


@refuse.jit
def group_norm(x: Any, weight: Any, bias: Any) -> Any:
    """The result, and each group's mean and reciprocal standard deviation."""
    return nn.group_norm(x, GROUPS, weight, bias, 1e-5, return_stats=True)


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    x = Spec((Dim("images", max=8), CHANNELS, Dim("pixels", max=128 * 128)), "float32")
    per_channel = Spec((CHANNELS,), "float32")
    group_norm.export(folder / "group_norm.refuse", x, per_channel, per_channel, arch="webgpu")
    (folder / "refuse.js").write_bytes(files("refuse").joinpath("refuse.js").read_bytes())
    shutil.copyfile(Path(__file__).with_name("index.html"), folder / "index.html")


if __name__ == "__main__":
    build(Path(sys.argv[1] if sys.argv[1:] else "site/group-norm"))
