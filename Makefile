PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test lint

install: .venv/has-dev

quickstart: .venv/has-core
	$(BIN)/roberta-repro quickstart

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/has-core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/has-dev: .venv/has-core
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
