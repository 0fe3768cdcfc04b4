"""Arrays that stay on the device, calls, reports, and what is said when something is missing."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest

import refuse
from benchmarks import webgpu as benchmark
from refuse import Dim, Spec, nn
from refuse.cli import demo
from refuse.cli.commands import main
from refuse.dtypes import F32, SHORT_NAMES
from refuse.emit_wgsl import default_emitter
from refuse.errors import ArgumentError, BoundsError, DeviceError, DTypeError
from tests.support import ROOT, assert_same, poison, succeeds_in_a_fork

X = np.random.default_rng(0).standard_normal((9, 301), F32)
needs_adapter = pytest.mark.webgpu


def placed(x):
    return refuse.to_device(x, "webgpu")


@pytest.fixture
def memory():
    return default_emitter().device_memory


def output_of(program, **environment):
    command, options = [sys.executable, "-c", program], {"capture_output": True, "text": True}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, **options)
    return result.stdout + result.stderr


@needs_adapter
@pytest.mark.parametrize("dtype", SHORT_NAMES, ids=str)
def test_an_array_comes_back_as_it_went(dtype):
    for x in (np.abs(X * 9).astype(dtype)[::2, ::-3], np.ones((), dtype), np.ones((0, 3), dtype)):
        array = placed(x)
        assert isinstance(array, refuse.DeviceArray) and placed(array) is array
        for each in (array, copy.copy(array), pickle.loads(pickle.dumps(array))):
            assert_same(each.numpy(), x, rtol=0)


@needs_adapter
def test_results_stay_on_the_device_and_updates_persist():
    @refuse.jit
    def step(state, weight, rate):
        state += rate * weight
        return state.sum(1)

    state, expected, sums = placed(X), X.copy(), []
    for rate in (0.5, 0.25, 0.5, 2.0):
        expected += F32.type(rate) * X[0]
        sums.append((step(state, placed(X[0]), rate), expected.sum(1)))
    assert "webgpu" in repr(sums[0][0])
    for result, values in [*sums, (state, expected)]:
        assert_same(result.numpy(), values, atol=1e-4)


@needs_adapter
def test_a_call_is_one_submit_and_makes_nothing_new(memory):
    fn, x = refuse.jit(lambda x: (x @ x.T).cumsum(0).sum(1) * x.max()), placed(X)
    assert len(fn.plan(x).kernels) > 2
    with patch.object(poison.Poisoned, "allocator", lambda self, x: self.library.allocator(x)):
        for _ in range(30):
            fn(x)
    with (
        patch.object(memory.queue, "submit", wraps=memory.queue.submit) as submit,
        patch.object(memory.device, "create_buffer") as create,
    ):
        fn(x)
    assert (submit.call_count, create.call_count) == (1, 0)


@needs_adapter
def test_idle_memory_is_bounded(memory):
    for k in range(1, 200):
        memory.free(memory.allocate(k * 100_000))
    assert memory._idle_bytes <= memory._most_used


@needs_adapter
def test_threads_share_the_device():
    fn = refuse.jit(lambda x, k: (x * k).cumsum(0).T.cumsum(0), device="webgpu")

    def work(k):
        assert_same(fn(X + k, float(k)), fn.__wrapped__(X + k, k), atol=0.1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))


@needs_adapter
def test_an_index_out_of_range_raises_in_its_own_call():
    take = refuse.jit(lambda x, rows: x[rows], device="webgpu")
    for wrong in (9, -10, 2**32):
        with pytest.raises(BoundsError):
            take(X, np.array([0, wrong]))
    assert_same(take(X, np.array([-1, 2])), X[[-1, 2]])


@needs_adapter
def test_misuse_is_refused():
    x = placed(X)
    with pytest.raises(ArgumentError, match="is on webgpu and .* is on cpu"):
        refuse.jit(np.add)(x, X)
    for other in ("cpu", "cuda"):
        with pytest.raises(ArgumentError, match="is on webgpu"):
            refuse.jit(np.exp, device=other)(x)
    with pytest.raises(ArgumentError, match="overlap"):
        refuse.jit(lambda a, b: np.add(a, b, out=a))(x, x)
    with pytest.raises(DTypeError, match="numpy"):
        np.asarray(x)
    with pytest.raises(BufferError, match="numpy"):
        np.from_dlpack(x)
    assert_same(refuse.jit(np.add, device="webgpu")(x, X).numpy(), X + X)


@needs_adapter
def test_a_forked_child_is_told_why_it_has_no_device():
    def work():
        with pytest.raises(DeviceError, match="spawn"):
            placed(X)

    assert succeeds_in_a_fork(work)


@needs_adapter
def test_tensors_on_the_host_give_tensors():
    torch = pytest.importorskip("torch")
    result = refuse.jit(nn.softmax, device="webgpu")(torch.from_numpy(X).T)
    assert_same(result.numpy(), nn.softmax(X.T))


@needs_adapter
def test_profile_and_autotune_time_the_device():
    fn = refuse.jit(lambda x, rows: x[rows].sum(1), device="webgpu", autotune=True)
    args = X[::-1, 1:], np.array([3, -1])
    assert_same(fn(*args), fn.__wrapped__(*args), atol=1e-5)
    profile = fn.profile(*args)
    assert profile.device == "webgpu" and profile.kernels[0].seconds > 0
    assert "GB/s" in repr(profile) and "roofline" not in repr(profile)


@needs_adapter
def test_an_exported_file_runs_here_too(tmp_path):
    def fn(x, scale):
        return nn.softmax(x * scale + X[0]), x.argmax(0)

    path = tmp_path / "f.refuse"
    refuse.jit(fn).export(path, Spec((Dim("rows", max=30), 301), F32), 1.0, arch="webgpu")
    loaded = refuse.load(path)
    for rows in (1, 2, 9):
        assert_same(loaded(X[:rows], 0.5), fn(X[:rows], 0.5))
    assert_same(loaded(placed(X), 2.0)[0].numpy(), fn(X, 2.0)[0])
    with pytest.raises(DeviceError, match="exported for webgpu, and cannot run on cpu"):
        refuse.load(path, "cpu")


@needs_adapter
def test_the_command_line_knows_the_device(capsys, monkeypatch, memory):
    monkeypatch.setattr(demo, "ROWS", 64)
    assert main(["info"]) == main(["demo", "--device", "webgpu"]) == 0
    assert main(["explain", "refuse.nn:softmax", "f32[8,8]", "--profile", "webgpu"]) == 0
    assert main(["explain", "refuse.nn:softmax", "f32[8,8]", "--show", "wgsl"]) == 0
    printed = capsys.readouterr().out
    for text in (memory.name, "matches NumPy", "in WebGPU", "softmax on webgpu", "@compute"):
        assert text in printed


@needs_adapter
def test_the_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["webgpu", "--small"])
    benchmark.main()
    assert capsys.readouterr().out.count("copies") >= 9


CALL = "import refuse, numpy; refuse.jit(abs, device='webgpu')(numpy.ones(3, 'f4'))"


def test_without_wgpu_the_error_says_what_to_install():
    printed = output_of(f"import sys; sys.modules['wgpu'] = None; {CALL}")
    assert "DeviceError" in printed and "pip install wgpu" in printed


@needs_adapter
def test_without_an_adapter_the_error_says_what_to_install():
    printed = output_of(CALL, WGPU_BACKEND_TYPE="D3D12" if sys.platform != "win32" else "Metal")
    assert "DeviceError: WebGPU has no adapter" in printed and "mesa-vulkan-drivers" in printed


@needs_adapter
def test_opengl_gives_the_right_result_if_it_is_all_there_is():
    """Mesa's compiler for it splits each fma, and then reorders the sums."""
    fn = "refuse.jit(lambda x, t: numpy.expm1(x[::-1] * 1e-9) * 1e9 * t, device='webgpu')"
    call = f"{fn}(numpy.ones(5, 'f4')[1:], 3.0).round(3)"
    printed = output_of(f"import refuse, numpy; print({call})", WGPU_BACKEND_TYPE="OpenGL")
    if "has no adapter" in printed:
        pytest.skip("needs OpenGL")
    assert "[3. 3. 3. 3.]" in printed


def test_a_users_emitter_may_still_take_the_name():
    register = "refuse.register_emitter('webgpu', refuse.simulator.Simulator())"
    call = "print(refuse.jit(abs, device='webgpu')(-numpy.ones(2)), 'wgpu' in sys.modules)"
    assert output_of(f"import refuse, numpy, sys; {register}; {call}") == "[1. 1.] False\n"
