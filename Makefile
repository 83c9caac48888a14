PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FUZZ ?= -seed=1 -runs=8000
BIN := .venv/bin
LAYERS := scripts serve models ops device
NATIVE := $(shell find device tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml device/cpu/CMakeLists.txt $(filter device/%,$(NATIVE))
CMAKE := $(BIN)/cmake -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN)/ninja)
TREE := build/tree
GPU_TESTS := tests/ops tests/device/test_traces.py tests/device/cuda/test_models.py \
	tests/models/test_logits.py tests/models/test_true_widths.py tests/serve/test_same_bits.py

# The tests start many Python processes, and each would otherwise compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve kernels wheel test test-full test-gpu check-gpu bench-gpu build-gpu sanitize fuzz lint format always

serve: .venv/installed
	$(BIN)/ringmill serve $(MODEL) $(FLAGS)

# `make serve` builds only this machine's fastest kernel set. This adds all the others.
kernels: | .venv/build-tools
	$(call install,all,.)

# One wheel with every kernel set, in dist/. It installs with no compiler.
wheel: | .venv/wheel-tools
	rm -rf build/wheel dist/ringmill-*.whl
	env -u RINGMILL_KERNEL_SETS $(BIN)/pip wheel --verbose --no-deps --no-build-isolation --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test: lint
	$(BIN)/pytest -m "not full"

test-full: .venv/test-tools
	$(BIN)/pip install --quiet triton==3.7.1  # the one that the CUDA build of the tests' torch takes
	$(BIN)/pytest -m full
	$(MAKE) fuzz

# These fetch nothing: they build the package beside whatever PYTHON has. docs/cuda.md lists what that must be.
test-gpu:
	$(MAKE) check-gpu
	$(MAKE) bench-gpu

check-gpu bench-gpu: export PYTHONPATH := $(abspath build/gpu)$(if $(PYTHONPATH),:$(PYTHONPATH))

# A process for each, because a kernel's fault spoils every later call in its process.
check-gpu: build-gpu
	status=0; for tests in $(GPU_TESTS); do \
		$(PYTHON) -m pytest --only-device cuda -k "not trained" $$tests $(PYTEST_FLAGS) || status=$$?; \
		[ $$status != 4 ] || break; \
	done; exit $$status

bench-gpu: build-gpu
	$(PYTHON) -m ringmill.scripts.bench.gpu $(FLAGS)

build-gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu .

# The op suite and a short serving run under ASan and UBSan, then the worker pool under TSan.
sanitize: .venv/test-tools
	$(BIN)/cmake -S device/cpu -B build/sanitize -G Ninja --log-level=WARNING -DSKBUILD=ON \
		-DCMAKE_MAKE_PROGRAM=$(abspath $(BIN)/ninja) -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
		-Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir) \
		-DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 PYTHONPATH=tests $(BIN)/pytest -p support.sanitized --capture=sys -m "not full" \
		tests/ops tests/serve/decoding/test_speculation.py tests/serve/http/test_completions.py -k "not trained and not numpy"
	$(BIN)/pytest tests/sanitize

# Fuzzes the config and checkpoint readers. A failing input is left in build/; pass it as FUZZ to run it again.
fuzz: .venv/test-tools
	$(BIN)/pip install --quiet atheris
	PYTHONPATH=tests $(BIN)/python tests/fuzz/readers.py -artifact_prefix=build/ -len_control=0 -max_len=256 $(FUZZ)

# mypy and import-linter need the folders in their installed shape.
lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	mkdir -p $(TREE)/ringmill && ln -sfn $(addprefix ../../../,$(LAYERS)) $(TREE)/ringmill
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p ringmill
	cd $(TREE) && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

format: .venv/test-tools
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff check --fix .

# Builds of tests/support/emulator, which runs the kernels in a process of its own.
RUNNER_arm := -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DRINGMILL_KERNEL_SETS=neondot,neon \
	-DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static
# SIMDe splits an AVX-512 vector into two AVX2 halves, so a multiply-add still rounds once.
RUNNER_simde := -DRINGMILL_KERNEL_SETS=avx512,avx512f -DCMAKE_CXX_FLAGS="-O1 -mavx2 -mfma -mf16c -DRINGMILL_EMULATE_X86"
RUNNER_tsan := -DRINGMILL_KERNEL_SETS=portable -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=thread"
# The library that the latest install or wheel was linked from.
RUNNER_shipped = -DCMAKE_EXE_LINKER_FLAGS=-static \
	-DRUNTIME=$$(echo $(CURDIR)/build/cp$$($(BIN)/python -c 'import sys; print("%d%d" % sys.version_info[:2])')-*/libruntime.a)

runner-%: always | .venv/build-tools
	$(CMAKE) -S tests/support/emulator -B build/runner-$* $(RUNNER_$*)
	$(BIN)/cmake --build build/runner-$*

$(BIN)/pip:
	@echo "== Making a virtual environment in .venv"
	$(PYTHON) -m venv .venv

# The build tools live in .venv, so that a change to one kernel rebuilds only what includes it.
.venv/build-tools: | $(BIN)/pip
	@echo "== Installing the build tools"
	$(BIN)/pip install "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja
	@touch $@

# $(call install,KERNEL_SETS,REQUIREMENT). Only with --verbose does pip show the compiler's progress.
define install
	@echo "== Compiling the kernels ($(1)), which takes about half a minute for each set, and installing ringmill"
	RINGMILL_KERNEL_SETS=$(1) $(BIN)/pip install --verbose --no-compile --no-build-isolation --editable $(2)
	@touch .venv/installed
endef

.venv/installed: $(BUILD_INPUTS) | .venv/build-tools
	$(call install,best,.)

.venv/wheel-tools: | .venv/build-tools
	$(BIN)/pip install --quiet auditwheel patchelf
	@touch $@

.venv/test-tools: $(BUILD_INPUTS) | .venv/build-tools
	$(call install,runnable,".[test]")
	@touch $@
