# Every target does its own set-up. All keep Ray on loopback, through reelserve/loopback.py.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo serve test test-service test-rest quick lint

demo: $(VENV)/.base
	$(BIN)/reelserve generate "a red circle moving left" --private -o demo.mp4

serve: $(VENV)/.base
	$(BIN)/reelserve up serve_config.yaml

# Side by side: a service's tests often wait, and the others take the time that they leave.
test: $(VENV)/.dev
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-service test-rest

test-service: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs tests/service

test-rest: $(VENV)/.dev
	OMP_NUM_THREADS=1 nice -n 19 $(BIN)/pytest -q -rs -m "not ray"

quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not ray and not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
