"""The torchrun example against eager. Each process runs this file, and finds us by entry point."""

import os
import runpy
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT

torch = pytest.importorskip("torch")


def declare_entry_points(folder):
    """What installing would write, so that a bare checkout is found too."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = (f"{name} = {target}\n" for name, target in groups["torch_dynamo_backends"].items())
    (info := folder / "refuse_fuser-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: refuse-fuser\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[torch_dynamo_backends]\n" + "".join(lines))


def launch(folder, processes, *wrappers, **variables):
    declare_entry_points(folder)
    variables["PYTHONPATH"] = f"{ROOT}{os.pathsep}{folder}"
    variables["REFUSE_CACHE_DIR"] = str(folder / "cache")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    places = ["--local-addr", "127.0.0.1", "--nproc-per-node", str(processes)]
    command = [*torchrun, *places, __file__, *wrappers]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("matches eager") == processes * len(wrappers)
    assert any(path.is_file() for path in (folder / "cache").rglob("*"))


def test_two_processes_share_gradients_and_a_cache_over_gloo(tmp_path):
    launch(tmp_path, 2, "ddp", CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_ddp_and_fsdp_over_nccl(tmp_path):
    launch(tmp_path, 1, "ddp", "fsdp")


def compare(train, device, fsdp):
    from refuse.pytorch import Report

    def outcome(backend):
        torch.compiler.reset()
        model, losses = train(device, fsdp, backend)
        return losses, [x.full_tensor() if fsdp else x for x in model.parameters()]

    with Report() as report:
        torch.testing.assert_close(outcome("refuse"), outcome("eager"), rtol=1e-4, atol=1e-4)
    assert len(report.plans) >= 2  # forward and backward
    print("matches eager")


if __name__ == "__main__":
    example = runpy.run_path(str(ROOT / "examples" / "train_distributed.py"))
    device = example["join"]()
    for wrapper in sys.argv[1:]:
        compare(example["train"], device, wrapper == "fsdp")
    torch.distributed.destroy_process_group()
