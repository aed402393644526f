PYTHON ?= python3
# Ray has no build for the newest Python.
FRAMEWORKS_PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Flower and lifelines hold other libraries back, so they get an environment of their own.
FRAMEWORKS := $(CURDIR)/.venv-frameworks/bin

.PHONY: demo test lint test-frameworks install

demo: install
	$(BIN)/fedworth demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Against a built wheel, which must also run outside the checkout.
test-frameworks:
	$(FRAMEWORKS_PYTHON) -m venv .venv-frameworks
	$(FRAMEWORKS)/pip install --quiet --constraint constraints.txt ".[dev,flower,nvflare,ray]" lifelines
	cd "$$(mktemp -d)" && "$(FRAMEWORKS)/fedworth" demo
	$(FRAMEWORKS)/pytest -m "" tests/test_output_shapes.py::test_the_c_index_is_that_of_lifelines \
		tests/test_flower*.py tests/test_nvflare*.py tests/test_deployments.py tests/test_cluster.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
