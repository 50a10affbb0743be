PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The summary lists failures only. `make test ARGS=-rs` also says why tests were skipped.
PYTEST := $(BIN)/pytest -n auto --dist worksteal --quiet -rfE

.PHONY: demo test test-slow lint docs protos check-protos test-install constraints

demo: $(VENV)/.core
	$(BIN)/beamfed train digits

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.dev check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python docs/write_api.py > docs/api.md

protos: $(VENV)/.dev
	protos/generate.sh $(BIN) .

check-protos: $(VENV)/.dev
	fresh=$$(mktemp -d) && protos/generate.sh $(BIN) $$fresh && \
	diff -r -x __init__.py -x __pycache__ $$fresh/beamfed/protos beamfed/protos && rm -r $$fresh

# Installs the wheel, and the last commit by its git URL, in clean environments outside the checkout.
test-install: $(VENV)/.dev
	tests/install.sh $(BIN)/python

constraints: $(VENV)/.dev
	$(BIN)/python -m pip list --format freeze --exclude beamfed --exclude pip > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.core

include $(wildcard tests/*/*.mk)
