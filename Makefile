PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test opinfo bench gpu

demo: .venv/installed-base
	$(BIN)/strew demo

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q -n auto --maxprocesses 8

opinfo: .venv/installed-test
	$(BIN)/python tests/opinfo.py

bench: .venv/installed-bench
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python benchmarks/session.py $(MODELS)
	$(BIN)/python benchmarks/optimize.py $(MODELS)
	$(BIN)/python benchmarks/scatters.py
	$(BIN)/python benchmarks/export.py
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/array_costs.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --target .venv/peers torch-scatter
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/arrays.py --chart docs/arrays.svg
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/drop_in.py
	PYTHONPATH=.venv/peers $(BIN)/python benchmarks/interfaces.py

# In the active environment, which needs a PyTorch for the GPU, pytest-xdist and hypothesis.
gpu:
	PYTHONPATH=src $(PYTHON) benchmarks/gpu.py
	TRITON_INTERPRET=0 STREW_EXAMPLES=45 PYTHONPATH=src $(PYTHON) -m pytest -q -n auto --maxprocesses 12 \
		tests/test_gpu.py tests/test_kernels.py -k "test_gpu or triton"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
