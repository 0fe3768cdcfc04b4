"""What threads and locks need, to go on working in a forked child and while Python shuts down."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


def _lock_across_forks() -> Any:
    """A lock that `fork` waits for, so that the child inherits it free and its work finished."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock


# `fork` takes them from last to first, and so must a thread that needs two. LLVM has one because a
# target machine serves one compilation at a time, and gains nothing from more.
DRIVER_LOCK, LLVM_LOCK, COMPILER_LOCK = (_lock_across_forks() for _ in range(3))


class cached_property(functools.cached_property[T]):
    """Without the lock that Python 3.11 gives it, which a child could inherit held."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


def submit(pool: Executor, function: Callable[..., T], *args: Any) -> Future[T]:
    """Once the main thread has ended a pool takes no work, and the caller does it."""
    try:
        return pool.submit(function, *args)
    except RuntimeError as error:
        if "shutdown" not in str(error):  # a thread could not start, and the work is queued
            raise
        return at_once(function, *args)


def at_once(function: Callable[..., T], *args: Any) -> Future[T]:
    done: Future[T] = Future()
    done.set_result(function(*args))
    return done
