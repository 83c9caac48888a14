PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FUZZ ?= -seed=1 -runs=3000
JOBS ?= 2
BIN := .venv/bin
LAYERS := scripts serve models ops device
NATIVE := $(shell find device scripts tests -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml device/cpu/CMakeLists.txt $(shell find device/cpu/native -type f)
CMAKE := $(BIN)/cmake -G Ninja --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN)/ninja)
TREE := build/tree
AGENT_CLIENTS := @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
LONG = $(findstring --long,$(PYTEST_FLAGS))
GPU_TESTS := tests/ops tests/device/test_traces.py tests/device/cuda/test_models.py \
	tests/models/test_logits.py tests/models/test_true_widths.py tests/serve/test_same_bits.py

# The tests start many Python processes, and each would otherwise compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve kernels wheel test test-full test-long test-gpu check-gpu bench-gpu build-gpu sanitize fuzz lint format
.PHONY: style types quick-tests builds downloads agent-clients always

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

# The tests run in JOBS processes, so torch and NumPy get one thread in each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(PYTEST_FLAGS)
ALONE = $(BIN)/pytest $$(grep -rl --include='test_*.py' mark.alone tests) $(PYTEST_FLAGS)

# Lint, types and the quick tests. Those that measure time come last, with the machine to themselves.
test: style
	$(MAKE) --jobs 2 types quick-tests
	$(ALONE) -m "alone and not full"

quick-tests: .venv/test-tools
	$(PYTEST) -m "not full and not alone"

# The slow checks. They need the system packages that .ci/run installs. The builds come first, beside the downloads.
BUILDS := wheel asan-$(if $(LONG),runnable,best) runner-tsan
ifeq ($(shell uname -m),x86_64)
BUILDS += runner-arm $(if $(LONG),runner-simde runner-neondot)
endif

builds: $(filter-out wheel,$(BUILDS)) agent-clients

test-full: .venv/test-tools .venv/wheel-tools .venv/full-tools
	$(MAKE) --jobs 3 downloads agent-clients $(BUILDS) fuzz
	$(MAKE) runner-shipped
	PREBUILT="$(BUILDS) runner-shipped" $(PYTEST) -m "full and not alone"
	$(ALONE) -m "full and alone"

# Both of the above, with whole parameter grids on every device, the largest models, and longer fuzzing.
test-long:
	$(MAKE) test PYTEST_FLAGS="--long $(PYTEST_FLAGS)"
	$(MAKE) test-full PYTEST_FLAGS="--long $(PYTEST_FLAGS)" FUZZ="-seed=1 -runs=40000"

downloads: .venv/test-tools
	PYTHONPATH=tests $(BIN)/python -m support.downloads

# The real Codex and Claude Code, which tests/serve/http/test_coding_agents.py runs against a server of its own.
agent-clients:
	npm install --prefix build/clients --ignore-scripts --no-package-lock --no-audit --no-fund --prefer-offline $(AGENT_CLIENTS)

# These fetch nothing: they build the package beside whatever PYTHON has. docs/cuda.md lists what that must be.
test-gpu:
	$(MAKE) check-gpu
	$(MAKE) bench-gpu

check-gpu bench-gpu: export PYTHONPATH := $(abspath build/gpu)$(if $(PYTHONPATH),:$(PYTHONPATH))

# A process for each, because a kernel's fault spoils every later call in its process.
check-gpu: build-gpu
	status=0; for tests in $(GPU_TESTS); do \
		$(PYTHON) -m pytest --only-device cuda --long -k "not trained" $$tests $(PYTEST_FLAGS) || status=$$?; \
		[ $$status != 4 ] || break; \
	done; exit $$status

bench-gpu: build-gpu
	$(PYTHON) -m ringmill.scripts.bench.gpu $(FLAGS)

build-gpu:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade --target build/gpu .

# The whole op suite and some serving under ASan and UBSan, and the worker pool and the mesh under TSan.
sanitize: .venv/test-tools
	$(BIN)/pytest --long tests/sanitize

# Fuzzes the config and checkpoint readers. A failing input is left in build/; pass it as FUZZ to run it again.
fuzz: .venv/test-tools .venv/full-tools
	PYTHONPATH=tests $(BIN)/python tests/fuzz/readers.py -artifact_prefix=build/ -len_control=0 -max_len=256 $(FUZZ)

lint: style types

style: .venv/test-tools | $(TREE)/ringmill
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	cd $(TREE) && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo

types: .venv/test-tools | $(TREE)/ringmill
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p ringmill

# mypy and import-linter need the folders in their installed shape.
$(TREE)/ringmill:
	mkdir -p $@ && ln -sfn $(addprefix ../../../,$(LAYERS)) $@

format: .venv/test-tools
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff check --fix .

# Builds of tests/support/emulator, which runs the kernels in a process of its own. -O1 halves their time.
FOR_ARM := -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
	-DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE=$(if $(LONG),-O3,-O1) -DCMAKE_EXE_LINKER_FLAGS=-static
RUNNER_arm := $(FOR_ARM) -DRINGMILL_KERNEL_SETS=neoni8mm,neon
RUNNER_neondot := $(FOR_ARM) -DRINGMILL_KERNEL_SETS=neondot
# SIMDe splits an AVX-512 vector into two AVX2 halves, so a multiply-add still rounds once.
RUNNER_simde := -DRINGMILL_KERNEL_SETS=avx512,avx512f,avxvnni \
	-DCMAKE_CXX_FLAGS="-O1 -mavx2 -mfma -mf16c -DRINGMILL_EMULATE_X86"
RUNNER_tsan := -DRINGMILL_KERNEL_SETS=portable -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=thread"
# The library that the latest install or wheel was linked from.
RUNNER_shipped = -DCMAKE_EXE_LINKER_FLAGS=-static \
	-DRUNTIME=$$(echo $(CURDIR)/build/cp$$($(BIN)/python -c 'import sys; print("%d%d" % sys.version_info[:2])')-*/libruntime.a)

runner-%: always | .venv/build-tools
	$(CMAKE) -S tests/support/emulator -B build/runner-$* $(RUNNER_$*)
	$(BIN)/cmake --build build/runner-$*

# The Python module under ASan and UBSan: asan-best or asan-runnable, for the kernel sets.
asan-%: always | .venv/build-tools
	$(CMAKE) -S device/cpu -B build/asan -DSKBUILD=ON -DRINGMILL_KERNEL_SETS=$* \
		-DPython_EXECUTABLE=$(abspath $(BIN)/python) -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir) \
		-DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/asan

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
	@echo "== Compiling the kernels ($(1)), which takes up to a minute for each set, and installing ringmill"
	RINGMILL_KERNEL_SETS=$(1) $(BIN)/pip install --verbose --no-compile --no-build-isolation --editable $(2)
	@touch .venv/installed
endef

.venv/installed: $(BUILD_INPUTS) | .venv/build-tools
	$(call install,best,.)

.venv/wheel-tools: | .venv/build-tools
	$(BIN)/pip install --quiet auditwheel patchelf
	@touch $@

# This Triton is the one that the CUDA build of the tests' torch takes.
.venv/full-tools: | .venv/build-tools
	$(BIN)/pip install --quiet --no-compile triton==3.7.1 atheris litellm openai-agents "pydantic-ai-slim[anthropic,openai]" "ray[serve]>=2.61"
	@touch $@

.venv/test-tools: $(BUILD_INPUTS) | .venv/build-tools
	$(call install,runnable,".[test]")
	@touch $@
