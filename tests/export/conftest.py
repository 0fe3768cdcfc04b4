import pytest

import refuse


@pytest.fixture
def exported(tmp_path):
    """Exports a function, and loads it again."""

    def run(fn, *args, arch="cpu", **kwargs):
        refuse.jit(fn).export(tmp_path / "f.refuse", *args, arch=arch, **kwargs)
        return refuse.load(tmp_path / "f.refuse")

    return run
