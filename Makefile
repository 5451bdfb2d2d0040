# `make run` and `make test` each do all their own set-up. Python tools go into .venv.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
EXPERIMENTS ?= recall scale projections heads order roles length
CCACHE = -D CMAKE_CXX_COMPILER_LAUNCHER=$(shell command -v ccache)

PACKAGE_SOURCES := CMakeLists.txt $(wildcard cmake/*) pyproject.toml \
  $(shell find include src python -type f -not -name '*.pyc')
CXX_FILES := $(shell find include src python tests examples experiments -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu')

# `make test-all` sets SLOW. Without it, slow tests are left out, and the builds that only run light
# cases are barely optimised.
CTEST = ctest -j $(JOBS) --output-on-failure --no-tests=error $(if $(SLOW),,--label-exclude slow)
FLAGS_asan = $(if $(SLOW),-O1,-O0) -g1
FLAGS_tsan = -O1 -g1
FLAGS_aarch64 = $(if $(SLOW),-O3,-O1) -DNDEBUG
OTHER_BUILDS := asan tsan aarch64
STEPS = test-python lint test-asan test-aarch64 tidy test-release $(if $(SLOW),test-tsan test-cuda test-windows build-macos)

.PHONY: run experiments stress test test-all lint tidy format clean test-tools wheel test-python test-cuda \
  gpu-packages test-gpu cross-tools test-windows build-macos \
  $(foreach build,release $(OTHER_BUILDS),configure-$(build) test-$(build))

run: .venv/regard.stamp
	$(BIN)/regard demo

# Tables go to the terminal, and plots to build/results.
experiments: configure-release
	cmake --build build/release -j $(JOBS) --target $(EXPERIMENTS:%=%_experiment)
	@set -e; for name in $(EXPERIMENTS); do \
	  echo; echo "== $$name"; build/release/experiments/$${name}_experiment build/results; done
	$(BIN)/python experiments/plot.py build/results

# Two steps at a time, so that one fills the cores that the other leaves idle.
test: test-tools
	@$(MAKE) --no-print-directory -j 2 --output-sync=target $(STEPS)

test-all:
	@$(MAKE) --no-print-directory test SLOW=1

$(BIN)/pip:
	scripts/install-system-packages run
	$(PYTHON) -m venv .venv

.venv/%.stamp: requirements/%.txt | $(BIN)/pip
	$(PIP) -r $<
	touch $@

# pip builds the wheel in an environment of its own, without torch.
.venv/regard.stamp: $(PACKAGE_SOURCES) | $(BIN)/pip
	$(PIP) .
	touch $@

test-tools: .venv/test.stamp
	@scripts/install-system-packages test

configure-release: test-tools
	cmake --preset release --log-level=WARNING $(CCACHE) -D REGARD_BUILD_EXPERIMENTS=ON \
	  -D REGARD_BUILD_PYTHON=ON -D Python_EXECUTABLE=$(abspath $(BIN)/python) \
	  -D nanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)

$(OTHER_BUILDS:%=configure-%): configure-%: test-tools
	cmake --preset $* --log-level=WARNING $(CCACHE) -D CMAKE_CXX_FLAGS_RELEASE="$(FLAGS_$*)"

# The wheel is made in the tests' own build, so the library is compiled once for both.
wheel: configure-release
	cmake --build build/release -j $(JOBS) --target _core modelled_gpu
	$(PIP) --no-build-isolation -C build-dir=build/release -C build.targets=_core .
	touch .venv/regard.stamp

lint: wheel
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: .venv/test.stamp
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

# It reads the units that the compiler does: a folder at a time.
tidy: wheel configure-asan configure-aarch64
	@sed -n 's/^ *"file": "\([^"]*\)".*/\1/p' build/release/compile_commands.json | grep -v /nanobind/ \
	  | xargs -d '\n' -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p build/release
	$(BIN)/clang-tidy --quiet -p build/aarch64 src/cpu/targets/neon.cpp src/cpu/targets/neon_i8mm.cpp
	$(BIN)/clang-tidy --quiet -p build/asan $(filter tests/fuzz/%.cpp,$(CXX_FILES))

test-release: wheel
	cmake --build build/release -j $(JOBS)
	$(CTEST) --test-dir build/release

$(OTHER_BUILDS:%=test-%): test-%: configure-%
	cmake --build build/$* -j $(JOBS) $(if $(SLOW),,--target regard_tests)
	$(CTEST) --test-dir build/$*

# It needs no GPU: the toolkit comes from pip.
SITE = $(wildcard $(CURDIR)/.venv/lib/python3*/site-packages)
test-cuda: test-tools
	$(PIP) --no-deps -r requirements/cuda.txt
	ln -sf libcudart.so.13 $(SITE)/nvidia/cu13/lib/libcudart.so
	ln -sfn lib $(SITE)/nvidia/cu13/lib64
	cmake --preset release -B build/cuda --log-level=WARNING $(CCACHE) -D REGARD_BUILD_CUDA=ON \
	  -D CMAKE_CUDA_COMPILER=$(SITE)/nvidia/cu13/bin/nvcc \
	  -D REGARD_CUTE_INCLUDE=$(SITE)/cutlass_library/source/include
	cmake --build build/cuda -j $(JOBS) --target layouts_test gpu_tests
	build/cuda/tests/cuda/layouts_test --gtest_brief=1
	build/cuda/tests/cuda/gpu_tests --gtest_brief=1 --gtest_filter='CudaStream.*'
	PATH=$(SITE)/nvidia/cu13/bin:$$PATH $(BIN)/python tests/cuda/check_compiled.py build/cuda/libregard_cuda.a
	$(BIN)/clang-tidy --quiet -p build/cuda src/cuda/stream.cpp \
	  build/cuda/tests/cuda/CMakeFiles/gpu_tests.dir/Unity/unity_0_cxx.cxx

# $(call cross,FOLDER,TARGET) builds the libraries and their tests for another system.
cross = cmake --preset release -B build/$(1) --log-level=WARNING --toolchain cmake/zig.cmake \
  -D REGARD_ZIG=$(SITE)/ziglang/zig -D REGARD_ZIG_TARGET=$(2) -D CMAKE_CXX_FLAGS_RELEASE="-O1 -g0 -DNDEBUG" \
  -D REGARD_TEST_MODELS=OFF && cmake --build build/$(1) -j $(JOBS)

cross-tools: test-tools .venv/cross.stamp
	@scripts/install-system-packages cross

test-windows: cross-tools
	$(call cross,windows,x86_64-windows-gnu)
	WINEPREFIX=$(CURDIR)/build/wine $(CTEST) --test-dir build/windows

build-macos: cross-tools
	$(call cross,macos,aarch64-macos)

# These come along to a machine with a GPU and no network. docs/cuda.md says what it must have.
gpu-packages: test-tools
	$(PIP) --upgrade --no-deps --target build/gpu-packages nlohmann-json $$(grep ^nanobind requirements/test.txt)
	cp -r /usr/src/googletest build/gpu-packages

test-gpu:
	scripts/test-gpu tests sanitizer benchmarks

test-python: wheel
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile $(if $(SLOW),,-m "not slow")

# Set these lower for a shorter campaign.
EFFORT ?= 4
FUZZ_SECONDS ?= 150
CHURN_SECONDS ?= 3600
LOAD_SECONDS ?= 1800
stress: SLOW = 1
stress: test-release test-asan test-tsan
	REGARD_TEST_EFFORT=$(EFFORT) REGARD_TEST_GUARDS=1 build/release/tests/regard_tests --gtest_brief=1
	REGARD_TEST_EFFORT=1 setarch -R build/asan/tests/regard_tests --gtest_brief=1
	cd build/asan/tests/fuzz && $(CURDIR)/tests/fuzz/run -max_total_time=$(FUZZ_SECONDS)
	build/release/tests/churn $(CHURN_SECONDS)
	$(BIN)/python tests/stress/load.py $(LOAD_SECONDS)

clean:
	rm -rf build .venv
