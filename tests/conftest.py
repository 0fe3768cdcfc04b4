"""Shared set-up: the devices to test on, poison, a private disk cache, and repeatable runs.

pytest -m gpu                   only the tests that need a GPU
pytest -m webgpu                only those that need a WebGPU adapter
REFUSE_TEST_SCALE=10 pytest     ten times as many random examples
pytest --hypothesis-profile=explore     new examples on every run
"""

import gc
import os
import shutil
import tempfile
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support import DEVICES, has_gpu, poison, sized, webgpu

settings.register_profile(
    "explore",
    deadline=None,
    database=None,
    derandomize=False,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("repeatable", settings.get_profile("explore"), derandomize=True)
settings.load_profile("repeatable")

# Several test processes may share one GPU, and JAX would take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    gc.set_threshold(50_000)  # planning makes many objects and few cycles
    poison.install()
    sized.install()
    config.addinivalue_line("filterwarnings", "error::refuse.RefuseWarning")
    cache = tempfile.mkdtemp(prefix="refuse-cache-")
    os.environ["REFUSE_CACHE_DIR"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_collection_finish():
    """What has been imported is here to stay, so the garbage collector need not visit it again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("webgpu") and (reason := webgpu.why_no_adapter()):
        webgpu.skip_or_fail(reason)


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        if reason.startswith("Skipped: needs"):
            terminalreporter.line(f"{count} skipped: each {reason.removeprefix('Skipped: ')}")


@pytest.fixture
def cu(monkeypatch):
    """Puts a fake with two GPUs in the driver's place."""
    from tests.support.fake_driver import FakeDriver

    fake = FakeDriver()
    fake.install(monkeypatch)
    yield fake
    fake.idle.set()
    assert not fake.mistakes
    assert not fake.stack


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    """Runs a test on every back end."""
    return request.param


@pytest.fixture
def short_loops(monkeypatch):
    """Reductions stay loops however short, so that tiny arrays can show what large ones meet."""
    monkeypatch.setattr("refuse.compile.unroll_short_axes", lambda graph, target: graph)
