PYTHON ?= python3
BIN := .venv/bin
# Most of PyTorch is never imported, so only what is gets compiled.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test

demo: .venv/.product
	$(BIN)/convsmith demo

test: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	@echo 'Installing into .venv. With PyTorch, that takes a few minutes.'
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -e '.[dev]'
	touch $@ .venv/.product
