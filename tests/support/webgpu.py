"""What the tests of WebGPU share. They use the best adapter, which in CI is a software one."""

import functools
import os

import pytest

import refuse
from refuse.api import Jitted
from refuse.emit_wgsl import WEBGPU, default_emitter


def skip_or_fail(reason):
    """CI installs all that these tests need, and must not pass because something is missing."""
    (pytest.fail if os.environ.get("REFUSE_TEST_WEBGPU") else pytest.skip)(reason)


@functools.cache
def why_no_adapter():
    try:
        default_emitter()
    except refuse.RefuseError as error:
        return f"needs a WebGPU adapter: {error.hint}"
    return None


def within_defaults(fn, device="webgpu", **options):
    """`jit`, for the limits that every device has, whatever this one's are."""
    return Jitted(fn, device, WEBGPU, **options)


def is_about_float64(error):
    return "cannot compute in float64" in str(error)
