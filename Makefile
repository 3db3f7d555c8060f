PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast lint bench gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/simclr.py --compare $(ARGS)

test: lint
	$(PYTEST) $(ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m tests.benchmarks $(ARGS)

# This uses $(PYTHON) as it is and installs nothing, since a GPU machine may reach no registry.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(PARTS) $(if $(DEVICE),--device "$(DEVICE)") $(if $(REPORT),--report "$(REPORT)")

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp file for each extra, renewed when the dependencies change.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
