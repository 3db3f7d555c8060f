PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder
NOT_FAST := tests/integrations tests/examples tests/benchmarks tests/gpu_check gradcache/integrations

.PHONY: demo test test-cuda test-fast lint bench gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/simclr.py --compare $(ARGS)

test: lint test-cuda
	$(PYTEST) -m "not cuda" $(ARGS)

# In processes of their own, because the stand-in for a card must be loaded before torch is.
test-cuda: $(VENV)/.dev
	$(PYTEST) -p tests.support.cuda_stand_in.plugin tests/devices tests/examples/test_cuda.py

test-fast: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -m "not slow and not cuda" $(NOT_FAST:%=--ignore=%) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev $(VENV)/peers
	$(BIN)/python -m tests.benchmarks $(ARGS)

# This uses $(PYTHON) as it is and installs nothing, since a GPU machine may reach no registry.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(PARTS) $(if $(DEVICE),--device "$(DEVICE)") $(if $(REPORT),--report "$(REPORT)")

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# luyug/GradCache, a peer for the benchmarks. It has our name on PyPI, so it goes in a folder apart.
$(VENV)/peers: | $(BIN)/python
	-$(BIN)/python -m pip install --quiet --no-deps --target $@ gradcache==0.0.1

# One stamp file for each extra, renewed when the dependencies change.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
