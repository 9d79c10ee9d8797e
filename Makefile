PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all test-gpu-kernels test-trainers test-package lint docs bench bench-counts bench-psgd bench-convergence bench-embedding bench-solvers gpu-check

demo: $(VENV)/.package
	$(BIN)/riemtorch embed --dataset mammals --dim 10 --seed 0 --out mammals.npz

test: $(VENV)/.dev
	$(PYTEST)

test-all: $(VENV)/.dev
	$(PYTEST) --all

# Triton chooses between interpreting and compiling when it is imported, so these are two runs.
test-gpu-kernels: $(VENV)/.triton
	TRITON_INTERPRET=1 $(PYTEST) tests/kernels/triton $(ARGS)
	TRITON_INTERPRET=0 $(PYTEST) tests/kernels/triton_builds $(ARGS)

# It downloads distilgpt2 from the Hugging Face Hub, once.
test-trainers: $(VENV)/.trainers
	$(PYTEST) tests/integration/trainers

test-package:
	PYTHON=$(PYTHON) .ci/check-package

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/geoopt_names.py
	$(BIN)/python benchmarks/adam_step.py
	$(BIN)/python benchmarks/retractions.py
	$(BIN)/python benchmarks/plain_step.py
	$(BIN)/python benchmarks/foreign.py
	$(BIN)/python benchmarks/distances.py
	$(BIN)/python benchmarks/hyperbolic_layers.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/spd_layers.py
	$(BIN)/python benchmarks/fsdp.py

# It installs nothing, and runs from the checkout with the given interpreter's packages.
gpu-check:
	@$(PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "gpu-check needs a CUDA device: set PYTHON=")'
	status=0; \
	workers=$$($(PYTHON) -c 'import xdist; print("--numprocesses auto --maxprocesses 8")' 2>/dev/null); \
	$(PYTHON) -m pytest -q -m cuda --continue-on-collection-errors $$workers || status=1; \
	PYTHONPATH=. $(PYTHON) benchmarks/gpu.py || status=1; \
	exit $$status

bench-counts: $(VENV)/.peers $(VENV)/.triton
	TRITON_INTERPRET=1 $(BIN)/python benchmarks/counts.py

bench-psgd: $(VENV)/.peers
	$(BIN)/python benchmarks/psgd.py
	$(BIN)/python benchmarks/psgd_networks.py

bench-convergence: $(VENV)/.peers
	$(BIN)/python benchmarks/convergence.py --out docs/convergence.png
	$(BIN)/python benchmarks/manifold_muon.py

bench-embedding: $(VENV)/.peers
	$(BIN)/python benchmarks/embedding.py
	$(BIN)/python benchmarks/graphs.py

bench-solvers: $(VENV)/.peers
	$(BIN)/python benchmarks/solvers.py

$(VENV)/.package: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "riemtorch needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.docs: $(VENV)/.package
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[docs]'
	touch $@

$(VENV)/.triton: $(VENV)/.dev
	$(BIN)/python -m pip install -q -c constraints.txt triton
	touch $@

$(VENV)/.trainers: $(VENV)/.dev
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[trainers]'
	touch $@

$(VENV)/.peers: $(VENV)/.package benchmarks/requirements.txt
	$(BIN)/python -m pip install -q -c constraints.txt -r benchmarks/requirements.txt
	touch $@
