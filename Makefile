PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench bench-psgd bench-convergence

demo: $(VENV)/.package
	$(BIN)/riemtorch embed --dataset mammals --dim 10 --seed 0 --out mammals.npz

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/adam_step.py

bench-psgd: $(VENV)/.package
	$(BIN)/python benchmarks/psgd.py
	$(BIN)/python benchmarks/psgd_transformer.py

bench-convergence: $(VENV)/.peers
	$(BIN)/python benchmarks/convergence.py --out docs/convergence.png

$(VENV)/.package: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "riemtorch needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.package benchmarks/requirements.txt
	$(BIN)/python -m pip install -q -c constraints.txt -r benchmarks/requirements.txt
	touch $@
