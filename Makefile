PYTHON ?= python3
BIN := .venv/bin
KERNELS := CMakeLists.txt $(wildcard roberta_kernels/src/*)
CLASSES ?= OursTest
EMULATION := tests/support/emulation
KERNEL_TESTS := $(BIN)/pytest tests/kernels --numprocesses 2
WARNINGS = $(CXX) -std=c++17 -fsyntax-only -fopenmp -fvisibility=hidden -Wall -Wextra -Werror -DMODULE_NAME=linted -DBUILD_NAME=linted \
	$$($(BIN)/python -c 'import nanobind, sysconfig; print("-isystem", nanobind.include_dir(), "-isystem", sysconfig.get_path("include"))') \
	roberta_kernels/src/module.cpp

.PHONY: install quickstart test test-emulated test-sanitized test-arm test-installs test-upstream test-oldest test-ray lint bench bench-embedding bench-jobs bench-serving check-gpu

install: .venv/has-dev

quickstart: .venv/has-core
	$(BIN)/roberta-repro quickstart

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-emulated: build/emulated/built
	KERNEL_BUILDS=build/emulated $(KERNEL_TESTS)

# Python itself is not built for the sanitizer, which so has to be loaded first, and would report its leaks.
test-sanitized: build/sanitized/built
	KERNEL_BUILDS=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" $(KERNEL_TESTS)

test-arm: .venv/has-dev
	bash .ci/test-arm

test-installs:
	for way in wheel sdist git light no-compiler; do bash .ci/try-install $$way || exit 1; done

# Transformers' tests for every model, from the source distribution of the installed release.
test-upstream: .venv/has-dev
	rm -rf build/upstream && mkdir -p build/upstream/fetched
	$(BIN)/pip install --quiet parameterized
	$(BIN)/pip download --quiet --no-deps --no-binary transformers --dest build/upstream \
		transformers==$$($(BIN)/python -c 'from importlib.metadata import version; print(version("transformers"))')
	tar -xzf build/upstream/*.tar.gz -C build/upstream/fetched --strip-components 2 --wildcards '*/tests/test_modeling_common.py'
	PYTHONPATH=build/upstream $(BIN)/pytest tests/upstream/common_tests.py -k $(CLASSES) -rf --numprocesses 2

# The lower bounds in pyproject.toml.
test-oldest: .venv-oldest/has-dev
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile

test-ray: .venv/has-dev
	$(BIN)/pip install --quiet "ray[data]"
	RAY_USAGE_STATS_ENABLED=0 $(BIN)/pytest tests/test_docs.py -k ray

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out CMakeLists.txt,$(KERNELS)) $(EMULATION)/*.h
	$(WARNINGS) -DISA_HEADER='"isa_avx2.h"' -DHAS_VNNI=0 -DHAS_BF16=0 -march=haswell
	$(WARNINGS) -DISA_HEADER='"isa_avx512.h"' -DHAS_VNNI=1 -DHAS_BF16=1 -march=cooperlake

# BENCH holds the benchmark's flags: make bench BENCH="--only sentence long"
bench: .venv/has-core .venv-peers/has-peers
	$(BIN)/python -m benchmarks.speed --peers .venv-peers/bin/python $(BENCH)

# make bench-jobs BENCH="classifier sentences.txt"
bench-jobs: .venv/has-dev .venv-peers/has-peers
	$(BIN)/python -m benchmarks.jobs --peers .venv-peers/bin/python $(BENCH)

# make bench-embedding BENCH="STS-B/dev.tsv novel.txt"
bench-embedding: .venv/has-core .venv-embedders/has-peers
	$(BIN)/python -m benchmarks.embedding --peers .venv-embedders/bin/python $(BENCH)

# make bench-serving BENCH=sentences.txt
bench-serving: .venv/has-dev .venv-infinity/has-peers
	$(BIN)/python -m benchmarks.serving --infinity .venv-infinity/bin/infinity_emb $(BENCH)

# It installs nothing: any Python with torch and Transformers will do.
check-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.check_gpu $(CHECK)

# Every instruction set, with those past AVX2 emulated.
build/emulated/built: FLAGS := -O1;-Wall;-Wextra;-Werror
build/sanitized/built: FLAGS := -O1;-g1;-fsanitize=address,undefined;-fno-sanitize-recover=all
build/%/built: $(KERNELS) $(EMULATION)/immintrin.h | .venv/has-dev
	$(BIN)/cmake -S . -B $(@D) --log-level=ERROR -DPython_EXECUTABLE=$(abspath $(BIN))/python \
		-DEMULATION=$(abspath $(EMULATION)) "-DKERNEL_FLAGS=$(FLAGS)"
	$(BIN)/cmake --build $(@D) --parallel 2
	touch $@

.venv-peers/has-peers: benchmarks/speed/peers.txt
.venv-infinity/has-peers: benchmarks/serving/peers.txt
.venv-embedders/has-peers: benchmarks/embedding/peers.txt
.venv-peers/has-peers .venv-infinity/has-peers .venv-embedders/has-peers:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venv-oldest/has-dev: pyproject.toml constraints-oldest.txt $(KERNELS)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable ".[dev]" --config-settings build-dir=build/oldest
	touch $@

.venv/has-core: pyproject.toml constraints.txt $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . --config-settings build-dir=build/install
	touch $@

# Not on top of has-core, and with the build's tools in .venv, so that the kernels are compiled once.
# seqeval has no wheel, and needs build tools of its own.
.venv/has-dev: pyproject.toml constraints.txt $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet scikit-build-core nanobind cmake ninja
	$(BIN)/pip install --quiet --no-deps --use-pep517 seqeval
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]" \
		--no-build-isolation --config-settings build-dir=build/dev
	touch $@ .venv/has-core
