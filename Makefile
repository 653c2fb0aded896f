PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Most installed modules are never imported. The others are compiled once, when they first are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint operations results install-check

# The main job: batched Hessians of a network, then a backward pass.
demo: $(VENV)/.base
	$(BIN)/jetfold bench --model-filter pinn_hessian_tanh --backward --num-iters 3

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

# Also the further seeds and examples, which would take CI over 15 minutes on a slow machine.
test-all: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every one of PyTorch's operator samples. Writes docs/operations.md.
operations: $(VENV)/.dev
	$(BIN)/python tools/operations.py

# Measures this commit, for at most 12 minutes. Another run adds any rows that are missing.
# Writes docs/results.md and its figure.
results: $(VENV)/.dev
	$(BIN)/python tools/results.py

# Installs a wheel, and then the last commit by its git URL, outside the checkout.
install-check: $(VENV)/.dev
	$(BIN)/python tools/install_check.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.base
