"""The package works when installed outside the checkout, from a wheel and from a git URL.

Nothing is downloaded: pip builds with the setuptools at hand, and leaves dependencies out.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]

PROGRAM = """
import numpy as np
import refuse

double = refuse.jit(lambda x: x + x, device="cpu")
assert double(np.arange(3.0)).tolist() == [0, 2, 4]
print(refuse.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, *OFFLINE)


def files_in(package):
    found = (path for path in package.rglob("*") if path.is_file())
    return {path.relative_to(package) for path in found if "__pycache__" not in path.parts}


@pytest.fixture
def source(tmp_path):
    """A copy of what is built, so that building leaves nothing behind in the checkout."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "refuse", copy / "refuse", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, copy)
    return copy


def assert_installs(requirement, source, folder):
    site = folder / "site"
    pip("install", requirement, "--target", site, "--no-compile")
    assert files_in(site / "refuse") == files_in(source / "refuse")
    environment = {**os.environ, "PYTHONPATH": str(site)}
    imported = run(sys.executable, "-c", PROGRAM, cwd=folder, env=environment)
    assert Path(imported.strip()).is_relative_to(site)


def test_installs_from_a_wheel(source, tmp_path):
    pip("wheel", source, "--wheel-dir", tmp_path)
    [wheel] = tmp_path.glob("refuse_fuser-*-py3-none-any.whl")
    assert_installs(wheel, source, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_installs_from_a_git_url(source, tmp_path):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *author, "commit", "--no-gpg-sign", "--message", "All of it", cwd=source)
    assert_installs(f"git+{source.as_uri()}", source, tmp_path)
