PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test lint bench

install: .venv/has-dev

quickstart: .venv/has-core
	$(BIN)/roberta-repro quickstart

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# BENCH holds the benchmark's flags: make bench BENCH="--only sentence long"
bench: .venv/has-core .venv-peers/has-peers
	$(BIN)/python -m benchmarks.speed --peers .venv-peers/bin/python $(BENCH)

.venv-peers/has-peers: benchmarks/speed/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@

.venv/has-core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/has-dev: .venv/has-core
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
