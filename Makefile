# Each target installs what it needs into .venv. Choose the Python with `make PYTHON=python3.12`.

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile

# Few of the installed modules are ever imported. Python compiles those, and must keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs clean

demo: .venv/has-refuse
	$(BIN)/python -m refuse demo

# There is a worker for each core, so BLAS and PyTorch get one thread in each.
test: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/mypy

# Reruns the examples in the docs, rewrites the outputs and pictures shown, and builds site/.
docs: .venv/has-test
	$(BIN)/python -m tools.docs
	$(BIN)/mkdocs build --quiet

clean:
	rm -rf .venv build *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-refuse: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/has-lint: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable '.[lint]'
	touch $@

# A recent pip resolves these in half the time.
# Tests that need PyTorch get its small CPU build if pip offers that, and are skipped if not.
.venv/has-test: pyproject.toml | $(BIN)/python
	$(INSTALL) --upgrade pip
	$(INSTALL) --editable '.[test,lint]'
	$(INSTALL) torch==2.13.0+cpu 2>/dev/null || echo "To test with PyTorch too, add it to .venv."
	touch $@ .venv/has-lint
