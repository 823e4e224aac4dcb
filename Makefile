# Each target sets up what it needs in a virtual environment, with no root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
# The tests run in shuffled order, and print its seed. `make test SEED=123` repeats that order.
PYTEST += $(if $(SEED),--randomly-seed=$(SEED))

.PHONY: demo test test-conformance test-hub test-full lint docs

demo: $(VENV)/has-base
	$(BIN)/moorage demo

test: $(VENV)/has-test
	$(PYTEST) -m "not full"

test-conformance: $(VENV)/has-test
	$(PYTEST) -m conformance

test-hub: $(VENV)/has-test $(VENV)/has-peers
	$(PYTEST) -m hub

test-full: $(VENV)/has-test $(VENV)/has-peers
	$(PYTEST)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/python scripts/site/build.py

$(VENV)/has-base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -m compileall -q framework plugins
	@$(BIN)/python -c "import pyopencl; assert any(p.get_devices() for p in pyopencl.get_platforms())" \
		2>/dev/null || $(BIN)/python -m pip install --quiet "pyopencl[pocl]" \
		|| echo "There is no OpenCL driver for this machine on PyPI, so only the CPU will run."
	@touch $@

$(VENV)/has-%: $(VENV)/has-base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
