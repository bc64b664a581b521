PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: test lint sweep demo bench bench-loops bench-optimizers gpu

test: lint
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

sweep: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m sweep

demo: $(VENV)/.demo
	$(BIN)/python examples/burgers.py $(ARGS)

bench: $(VENV)/.demo $(VENV)/.peers
	$(BIN)/python -m benchmarks.losses $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-loops)

bench-loops: $(VENV)/.demo $(VENV)/.loops
	$(BIN)/python -m benchmarks.loops $(ARGS)

bench-optimizers: $(VENV)/.demo $(VENV)/.peers
	$(BIN)/python -m benchmarks.optimizers $(ARGS)

# In the environment that is active, since its PyTorch must be a CUDA build.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@
