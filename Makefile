VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
PADDLE_PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: demo test opinfo bench gpu

demo: .venv/installed-base
	$(BIN)/strew demo

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

opinfo: .venv/installed-test
	$(BIN)/python tests/opinfo.py

bench: .venv/installed-bench .venv/paddle/installed
	$(BIN)/python benchmarks/session.py $(MODELS)
	$(BIN)/python benchmarks/optimize.py $(MODELS)
	$(BIN)/python benchmarks/scatters.py
	$(BIN)/python benchmarks/export.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/array_costs.py
	$(BIN)/pip install --quiet --upgrade --target .venv/peers --group numba
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --target .venv/peers torch-scatter
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/cluster.py
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/arrays.py --chart docs/arrays.svg
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/drop_in.py
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/interfaces.py --match '^(?!Paddle)'
	PYTHONPATH=src .venv/paddle/bin/python benchmarks/interfaces.py --match '^Paddle'

# In the active environment, which needs a PyTorch for the GPU, pytest-xdist and hypothesis.
gpu: PYTHON = python3
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py
	TRITON_INTERPRET=0 STREW_EXAMPLES=45 PYTHONPATH=src $(PYTHON) -m pytest -q -n auto --maxprocesses 12 \
		tests/test_gpu.py tests/test_kernels.py -k "test_gpu or triton"

# $(call need,COMMAND,VERSION) stops with one line unless the command is that Python.
need = $(if $(filter $(2).%,$(shell $(1) -V 2>/dev/null)),,$(error \
	Install Python $(2), so that `$(1)` runs it))

.venv/python-$(VERSION):
	$(call need,$(PYTHON),$(VERSION))
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/installed-%: pyproject.toml .venv/python-$(VERSION)
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	$(if $(filter base,$*),,$(BIN)/pip install --quiet --no-deps --group openvino)
	touch $@

.venv/paddle/installed: pyproject.toml .venv/python-$(VERSION)
	$(call need,$(PADDLE_PYTHON),3.12)
	$(PADDLE_PYTHON) -m venv --upgrade-deps .venv/paddle
	.venv/paddle/bin/pip install --quiet --group paddle
	touch $@
