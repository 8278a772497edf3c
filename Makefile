VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALLED := .venv/.installed

# Most of a launch is imports, so keep their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint bench gpu-check

install: $(INSTALLED)

$(BIN)/python$(VERSION):
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2> /dev/null || { \
	  echo "error: Shardwise needs python$(VERSION) on the PATH, or as PYTHON=FILE. To get it: uv python install $(VERSION)" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

$(INSTALLED): setup.cfg pyproject.toml | $(BIN)/python$(VERSION)
	$(BIN)/python -m pip install --quiet --upgrade --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/accelerate launch --config_file fsdp.yaml recipes/tfno.py

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py

# One part alone: make gpu-check ARGS='--only speed --rows tfno'
gpu-check: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)
