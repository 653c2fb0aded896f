PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Most installed modules are never imported. The others are compiled once, when they first are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-pretend gpu lint operations results install-check

# The main job: batched Hessians of a network, then a backward pass.
demo: $(VENV)/.base
	$(BIN)/jetfold bench --model-filter pinn_hessian_tanh --backward --num-iters 3

test: $(VENV)/.dev
	$(PYTEST) -m 'not slow'

# Also the further seeds and examples, which would take CI over 15 minutes on a slow machine.
test-all: $(VENV)/.dev
	$(PYTEST)

# The GPU's tests on a pretend device, which takes a process of its own. Two need Triton.
test-pretend: $(VENV)/.triton
	OMP_NUM_THREADS=1 PYTHONPATH=$(VENV)/triton $(BIN)/pytest -q --device pretend tests/gpu

# The tests and the main benchmarks on a real GPU. Writes the files gpu-*.
# `make gpu WITH=python` takes an environment of your own, with its PyTorch, in place of .venv.
GPU ?= 0
GPU_PYTHON := PYTHONPATH=$(CURDIR)/src $(or $(WITH),$(BIN)/python)
GPU_BENCH := $(GPU_PYTHON) -m jetfold bench --gpu $(GPU) --jit --size full --num-iters 5 \
	--model-filter pinn_hessian_tanh,navier_stokes,burgers,laplacian
gpu: $(if $(WITH),,$(VENV)/.dev)
	$(GPU_BENCH) --output gpu-forward.json --output gpu-forward.md
	$(GPU_BENCH) --backward --output gpu-training.json --output gpu-training.md
	$(GPU_PYTHON) -m pytest -q -n 4 -m 'not slow' --device cuda:$(GPU) --junitxml gpu-tests.xml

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

# Triton lies apart, so that the other tests see PyTorch as it was installed.
$(VENV)/.triton: $(VENV)/.dev
	$(PIP) --upgrade --no-deps --target $(VENV)/triton triton
	touch $@
