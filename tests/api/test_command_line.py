"""`python -m refuse explain`, `export` and `info`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refuse
from refuse.cli.commands import main
from tests.support.fake_driver import FakeDriver

MODEL = """
import refuse
from neighbour import GAIN

def scaled(x, by=1.0, axis=None):
    return (x * by * GAIN).sum(axis)

def lookup(table, rows):
    return table[rows]

@refuse.jit(device="cpu", tf32=True)
def product(a, b):
    return a @ b

@refuse.jit(keep_bfloat16=True)
def halved(x):
    return x * 0.5

if __name__ == "__main__":
    raise SystemExit("this must not run")
"""


@pytest.fixture
def explain(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "neighbour.py").write_text("GAIN = 3")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        assert main(["explain", *line.split()]) == status
        return capsys.readouterr()[status]

    yield run
    sys.modules.pop("neighbour", None)


def test_arrays_literals_and_keywords(explain):
    text = explain("model.py:scaled f16[4096,1024] 0.5 axis=1")
    assert text.startswith("scaled on sm_90a\n1 kernel moves 8.4 MB")
    assert "model.py:6  return (x * by * GAIN).sum(axis)" in text
    assert "on sm_80\n1 kernel moves 8 B" in explain("model.py:scaled float32[] --arch sm_80")
    assert "column scheduler" in explain("model.py:scaled f32[4096,64]:[1,4096] axis=1")


def test_a_jitted_function_keeps_its_options(explain):
    assert "mma" in explain("model.py:product f32[512,512] f32[512,512]")
    assert "moves 400 B" in explain("model.py:halved bf16[100]")


def test_a_forced_choice_shows_in_the_code(explain):
    line = "numpy:negative f32[65536] --show ptx"
    assert "ld.global.nc.v4" in explain(line)
    assert "ld.global.nc.v2" in explain(f"{line} --force lanes=2")
    assert "def negative(" in explain("numpy:negative f32[8] --show ir")
    assert "@kernel(" in explain("numpy:negative f32[8] --show llvm --arch cpu")


def test_a_page_is_written(explain):
    explain("refuse.nn:softmax bf16[64,64] --html page.html")
    assert "<title>softmax" in Path("page.html").read_text("utf-8")


def test_a_profile_counts_or_times(explain, device):
    table = explain(f"model.py:lookup f32[9,8]:[-8,1] rows=i64[5] --profile {device}")
    assert ("bank conflicts" if device == "sim" else "reached") in table.splitlines()[-2]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("scaled", "names no function"),
        ("absent.py:scaled", "no file 'absent.py'"),
        ("absent:scaled", "cannot import absent"),
        ("model.py:GAIN", "no function 'GAIN'"),
        ("model.py:scaled", "takes (x, by, axis)"),
        ("model.py:scaled f17[4]", "neither an array nor"),
        ("model.py:scaled f16[4,,4]", "neither an array nor"),
        ("model.py:scaled f16[4,4]:[1]", "a stride for each"),
        ("model.py:scaled f16[4] --arch sm_1", "unknown arch"),
        ("model.py:scaled f16[4] --force lanes", "TOPIC=VALUE"),
        ("model.py:scaled f16[4] --profile abacus", "unknown device"),
        ("model.py:product f16[4,4] f16[4,4] --profile abacus", "unknown device"),
        ("model.py:scaled f16[4] --profile sim --arch sm_80", "leave --arch out"),
        ("model.py:scaled f16[99999,99999] --profile sim", "smaller shapes"),
        ("model.py:scaled f16[4] --html absent/page.html", "cannot write"),
        ("model.py:product f16[4,5] f16[4,5]", "model.py:13"),
    ],
)
def test_mistakes_get_a_message(explain, line, complaint):
    assert complaint in explain(line, status=1)


def test_info_lists_versions():
    command = [sys.executable, "-m", "refuse", "info"]
    text = subprocess.check_output(command, cwd=Path(refuse.__file__).parent.parent, text=True)
    rows = {line[:15].strip(): line[15:] for line in text.splitlines()}
    assert (rows["refuse"], rows["numpy"]) == (refuse.__version__, np.__version__)
    assert rows["driver"]


def test_info_lists_gpus(monkeypatch, capsys):
    FakeDriver().install(monkeypatch)
    assert main(["info"]) == 0
    gpus = [line for line in capsys.readouterr().out.splitlines() if line.startswith("cuda:")]
    assert len(gpus) == 2
    assert "108 SMs" in gpus[0]


def test_the_demo_shows_its_source(capsys, monkeypatch):
    monkeypatch.setattr("refuse.cli.demo.ROWS", 8)
    assert main(["demo"]) == 0
    assert "h = x + residual" in capsys.readouterr().out


def test_export_writes_a_file_for_a_range(explain, capsys):
    line = "export model.py:scaled f32[rows,2*half] by=2.0 axis=1 --dim rows=9 --dim half=2:8:2"
    assert main([*line.split(), "--arch", "cpu", "-o", "scaled.refuse"]) == 0
    assert capsys.readouterr().out.startswith("wrote scaled.refuse: ")
    x = np.ones((3, 12), np.float32)
    assert refuse.load("scaled.refuse")(x, 0.5, 1).tolist() == [18] * 3
    assert "rows = 9" in explain("model.py:scaled f32[rows] --dim rows=9")
    assert "add --dim rows=MAX" in explain("model.py:scaled f32[rows]", 1)
    assert "--dim takes NAME=MAX" in explain("model.py:scaled f32[rows] --dim rows", 1)
