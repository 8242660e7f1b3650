# Every target does its own set-up. All keep Ray on loopback, through reelserve/loopback.py.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# `make test SHUFFLE=1` draws a seed for the tests' order. It is in the printed commands; SEED=N repeats it.
ifdef SHUFFLE
SEED := $(or $(SEED),$(shell $(PYTHON) -c 'import random; print(random.randrange(10**6))'))
endif
# The tests start about a hundred processes, so our modules must be compiled only once.
PYTEST := env OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -rsfE $(if $(SEED),--shuffle=$(SEED))
TWO_WORKERS := --ignore tests/service -n 2 --dist loadfile $(if $(SEED),--no-loadscope-reorder)
# Deno lints, formats and type-checks the studio's scripts. Its makers publish it as a wheel, so no Node is needed.
DENO := env DENO_NO_UPDATE_CHECK=1 $(BIN)/deno
STUDIO := deployments/ingress/studio

.PHONY: demo serve test test-service test-rest quick lint

demo: $(VENV)/.base
	$(BIN)/reelserve generate "a red circle moving left" --private -o demo.mp4

serve: $(VENV)/.base
	$(BIN)/reelserve up serve_config.yaml

# Side by side. The tests on Ray come first for the CPU, but often wait. The others have a worker for each of
# two cores, at a low priority: they fill those waits, and take both cores once Ray is done.
test: $(VENV)/.dev
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-service test-rest SEED=$(SEED)

test-service: $(VENV)/.dev
	$(PYTEST) tests/service

test-rest: $(VENV)/.dev
	nice -n 19 $(PYTEST) $(TWO_WORKERS)

quick: $(VENV)/.dev
	$(PYTEST) $(TWO_WORKERS) -m "not slow"

lint: $(VENV)/.dev $(VENV)/.scripts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(DENO) lint $(STUDIO)
	$(DENO) fmt --check '$(STUDIO)/**/*.js'
	$(DENO) check $(STUDIO)/main.js

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("reelserve needs Python 3.11 to 3.14: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time takes a few minutes and about 6 GB."
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV), with the test tools."
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/.base

$(VENV)/.scripts: Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet deno==2.9.9
	@touch $@
