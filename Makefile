# `make run` and `make test` each do all their own set-up. Python tools go into .venv.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
EXPERIMENTS ?= recall scale projections heads order roles length
PRESETS := release asan tsan aarch64

PACKAGE_SOURCES := CMakeLists.txt cmake/json.cmake pyproject.toml \
  $(shell find include src python -type f -not -name '*.pyc')
CXX_FILES := $(shell find include src python tests examples experiments -name '*.h' -o -name '*.cpp')

.PHONY: run experiments stress test lint tidy format test-python $(PRESETS:%=test-%) test-tools clean
.NOTPARALLEL:

run: .venv/regard.stamp
	$(BIN)/regard demo

# Tables go to the terminal, and plots to build/results.
experiments: test-tools
	cmake --preset release --log-level=WARNING -D REGARD_BUILD_EXPERIMENTS=ON
	cmake --build build/release -j $(JOBS) --target $(EXPERIMENTS:%=%_experiment)
	@set -e; for name in $(EXPERIMENTS); do \
	  echo; echo "== $$name"; build/release/experiments/$${name}_experiment build/results; done
	$(BIN)/python experiments/plot.py build/results

test: lint $(PRESETS:%=test-%) test-python tidy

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

lint: test-tools .venv/regard.stamp
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: .venv/test.stamp
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

# Warnings in the bindings are errors here, where clang-tidy compiles them.
tidy: test-tools
	cmake --preset release -B build/tidy --log-level=WARNING -D REGARD_BUILD_PYTHON=ON -D REGARD_UNITY=OFF \
	  -D REGARD_BUILD_EXPERIMENTS=ON \
	  -D Python_EXECUTABLE=$(abspath $(BIN)/python) \
	  -D nanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	@printf '%s\n' $(filter-out %/neon.cpp tests/fuzz/%,$(filter %.cpp,$(CXX_FILES))) \
	  | xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p build/tidy
	cmake --preset aarch64 --log-level=WARNING
	$(BIN)/clang-tidy --quiet -p build/aarch64 src/cpu/targets/neon.cpp
	cmake --preset asan --log-level=WARNING
	$(BIN)/clang-tidy --quiet -p build/asan $(filter tests/fuzz/%.cpp,$(CXX_FILES))

$(PRESETS:%=test-%): test-%: test-tools
	cmake --preset $* --log-level=WARNING $(if $(filter release,$*),-D REGARD_BUILD_EXPERIMENTS=ON)
	cmake --build build/$* -j $(JOBS)
	ctest --test-dir build/$* -j $(JOBS) --output-on-failure --no-tests=error

test-python: test-tools .venv/regard.stamp
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

# Set these lower for a shorter campaign.
EFFORT ?= 4
FUZZ_SECONDS ?= 150
CHURN_SECONDS ?= 3600
stress: test-release test-asan test-tsan
	REGARD_TEST_EFFORT=$(EFFORT) REGARD_TEST_GUARDS=1 build/release/tests/regard_tests --gtest_brief=1
	REGARD_TEST_EFFORT=1 setarch -R build/asan/tests/regard_tests --gtest_brief=1
	cd build/asan/tests/fuzz && $(CURDIR)/tests/fuzz/run -max_total_time=$(FUZZ_SECONDS)
	build/release/tests/churn $(CHURN_SECONDS)

clean:
	rm -rf build .venv
