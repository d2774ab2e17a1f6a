PYTHON ?= python3
BIN := .venv/bin
SOURCES := $(wildcard roberta_kernels/src/*)
KERNELS := hatch_build.py $(SOURCES)
CLASSES ?= OursTest
EMULATION := tests/support/emulation
X86_BUILDS := avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 avx512_winograd avx512_amx
KERNEL_TESTS := $(BIN)/pytest tests/kernels --numprocesses 2
SYSTEMS := manylinux_2_17_x86_64 manylinux_2_17_aarch64 win_amd64 macosx_11_0_arm64
# Builds from here share the compiler's cache. pip's own leave nothing behind.
export ZIG_GLOBAL_CACHE_DIR ?= $(CURDIR)/build/zig

.PHONY: install quickstart wheels test test-emulated test-sanitized test-arm test-windows test-installs test-upstream test-oldest test-ray lint bench bench-embedding bench-jobs bench-serving check-gpu

install: .venv/has-dev

quickstart: .venv/has-core
	$(BIN)/roberta-repro quickstart

test: .venv/has-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Every instruction set, with those past AVX2 emulated.
test-emulated: .venv/has-dev
	$(BIN)/python hatch_build.py build/emulated -mcpu=x86_64_v3 -Wno-psabi -I$(EMULATION)
	KERNEL_BUILDS=build/emulated $(KERNEL_TESTS)

# Python itself is not built for the sanitizer, which so has to be loaded first, and would report its leaks.
# One test asks for more memory than there is, at which the sanitizer would abort.
test-sanitized: $(X86_BUILDS:%=build/sanitized/%.so) .venv/has-dev
	KERNEL_BUILDS=build/sanitized ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" $(KERNEL_TESTS)

wheels: $(SYSTEMS:%=wheel-%)
	$(BIN)/pip install --quiet auditwheel check-wheel-contents delvewheel macholib twine
	bash .ci/check-wheels

wheel-%: .venv/has-dev
	KERNEL_TARGET=$* $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

test-arm: wheel-manylinux_2_17_aarch64
	bash .ci/test-arm

test-windows: wheel-win_amd64
	bash .ci/test-windows

test-installs:
	for way in wheel sdist git light docker; do bash .ci/try-install $$way || exit 1; done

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
	$(BIN)/clang-format --dry-run --Werror $(SOURCES) $(EMULATION)/*.h
	$(BIN)/python hatch_build.py build/linted -Wall -Wextra -Werror -O0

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

# Emulated too, and by the system's g++, since zig has no address sanitizer.
build/sanitized/%.so: $(SOURCES) $(EMULATION)/immintrin.h
	mkdir -p $(@D)
	$(CXX) -std=c++17 -shared -fPIC -O1 -g1 -fno-strict-aliasing -fsanitize=address,undefined -fno-sanitize-recover=all \
		-mavx2 -mfma -Wno-psabi -I$(EMULATION) -DISA_HEADER='"isa_$(firstword $(subst _, ,$*)).h"' \
		-DHAS_VNNI=$(if $(findstring _,$*),1,0) -DHAS_BF16=$(if $(filter %bf16 %winograd %amx,$*),1,0) \
		-DHAS_WINOGRAD=$(if $(filter %winograd,$*),1,0) -DHAS_AMX=$(if $(filter %amx,$*),1,0) \
		$(addprefix roberta_kernels/src/,module.cpp memory.cpp threads.cpp) -o $@

.venv-peers/has-peers: benchmarks/speed/peers.txt
.venv-infinity/has-peers: benchmarks/serving/peers.txt
.venv-embedders/has-peers: benchmarks/embedding/peers.txt
.venv-peers/has-peers .venv-infinity/has-peers .venv-embedders/has-peers:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venv-oldest/has-dev: pyproject.toml constraints-oldest.txt $(KERNELS)
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable ".[dev]"
	touch $@

.venv/has-core: pyproject.toml constraints.txt $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# Not on top of has-core, and with the build's tools in .venv, so that the kernels are compiled once.
# seqeval has no wheel, and needs build tools of its own.
.venv/has-dev: pyproject.toml constraints.txt $(KERNELS)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet editables hatchling
	$(BIN)/pip install --quiet "$$($(BIN)/python -c 'import hatch_build; print(hatch_build.ZIGLANG)')"
	$(BIN)/pip install --quiet --no-deps --use-pep517 seqeval
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]" --no-build-isolation
	touch $@ .venv/has-core
