"""Calls go on working in a forked child and while Python shuts down, and Ctrl-C stops them."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import refuse
from refuse import ir
from refuse.runtime import cpu
from tests.support import succeeds_in_a_fork

X = np.ones((1024, 1024), np.float32)


def test_a_child_that_is_forked_while_another_thread_compiles():
    fused, done = refuse.jit(lambda x, n: np.tanh(x[:n]).sum(0) ** n), threading.Event()

    def compile_much():
        for n in range(2, 1000):
            if not done.is_set():
                fused(X, n)

    def child():
        assert fused(X[:, :5] * 0, 1).tolist() == [0] * 5

    busy = threading.Thread(target=compile_much)
    busy.start()
    try:
        assert all(succeeds_in_a_fork(child, 30) for _ in range(8))
    finally:
        done.set()
        busy.join()


def test_a_child_that_is_forked_while_another_thread_plans(monkeypatch):
    inside, go_on, size = threading.Event(), threading.Event(), vars(ir.Node)["size"]

    def slow(node, plain=size.func):
        if threading.current_thread() is busy:
            inside.set()
            go_on.wait()
        return plain(node)

    monkeypatch.setattr(size, "func", slow)
    fused = refuse.jit(lambda x: x + 1)
    busy = threading.Thread(target=fused, args=(X,))
    busy.start()
    inside.wait()
    try:
        assert succeeds_in_a_fork(lambda: fused(X), 30)
    finally:
        go_on.set()
        busy.join()


LATE = """
import atexit, threading, numpy as np, refuse

def late(k):
    x = np.ones((1024, 1024), np.float32)
    print(refuse.jit(lambda x: (x.cumsum(k) + 1).max(), autotune=bool(k))(x), flush=True)

atexit.register(late, 0)
threading.Thread(target=lambda: (threading.main_thread().join(), late(1))).start()
"""


def test_calls_after_the_main_thread_has_ended():
    done = subprocess.run([sys.executable, "-c", LATE], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["1025.0"] * 2, "")


def test_a_first_call_at_exit_leaves_quietly():
    first = "import atexit, numpy, refuse; atexit.register(lambda: refuse.jit(abs)(numpy.ones(2)))"
    done = subprocess.run([sys.executable, "-c", first], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


DURING_AN_IMPORT = """
import os, signal, sys, threading, time, numpy as np, refuse

def run():
    return refuse.jit(abs)(-np.ones(2)).sum()

def pause(event, args):
    if event == "import" and args[0] == sys.argv[1] and not inside.is_set():
        inside.set()
        time.sleep(0.3)

inside = threading.Event()
sys.addaudithook(pause)
threading.Thread(target=run).start()
assert inside.wait(30)
if not os.fork():
    signal.alarm(30)
    os._exit(int(run()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize("module", ["refuse.compile", "llvmlite.binding.ffi"])
def test_a_child_that_is_forked_while_another_thread_makes_the_first_call(module):
    printed = subprocess.check_output([sys.executable, "-c", DURING_AN_IMPORT, module], text=True)
    assert printed.split() == ["2"]


@pytest.mark.parametrize("cores", [1, 2])
def test_ctrl_c_does_not_wait_for_a_whole_kernel(cores, monkeypatch):
    """Left alone, this call would take many minutes."""
    monkeypatch.setattr(cpu, "CORES", cores)

    def interrupt_once_it_runs():
        while not pairs._dispatcher.plans._entries.entries:
            time.sleep(0.01)
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def child():
        threading.Thread(target=interrupt_once_it_runs, daemon=True).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            pairs(np.linspace(1, 2, 1 << 22, dtype=np.float32))

    pairs = refuse.jit(lambda x: np.sin(x[:, None] * x[:50_000]).sum(1))
    assert succeeds_in_a_fork(child, 60)


def test_windows_is_told_what_works(monkeypatch):
    fused = refuse.jit(lambda x: np.cbrt(x).min(0) - 0.125)
    fused.plan(X)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(refuse.RefuseError, match=r"(?s)Windows.*WSL"):
        fused(X)
