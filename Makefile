PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
FUZZ ?= -seed=1 -runs=8000
BIN := .venv/bin
LAYERS := scripts serve models ops device
NATIVE := $(shell find device tests -name '*.cpp' -o -name '*.h')
TREE := build/tree
GPU_TESTS := tests/ops tests/device/test_traces.py tests/device/cuda/test_models.py \
	tests/models/test_logits.py tests/models/test_true_widths.py tests/serve/test_same_bits.py

.PHONY: serve test test-full test-gpu check-gpu bench-gpu build-gpu sanitize fuzz lint format

serve: .venv/installed
	$(BIN)/ringmill serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -m "not full"

test-full: .venv/installed .venv/test-tools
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
sanitize: .venv/installed .venv/test-tools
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
fuzz: .venv/installed .venv/test-tools
	$(BIN)/pip install --quiet atheris
	PYTHONPATH=tests $(BIN)/python tests/fuzz/readers.py -artifact_prefix=build/ -len_control=0 -max_len=256 $(FUZZ)

# mypy and import-linter need the folders in their installed shape.
lint: .venv/installed .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	mkdir -p $(TREE)/ringmill && ln -sfn $(addprefix ../../../,$(LAYERS)) $(TREE)/ringmill
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p ringmill
	cd $(TREE) && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

format: .venv/test-tools
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The build tools live in .venv, so that a change to one kernel rebuilds only what includes it.
.venv/installed: pyproject.toml device/cpu/CMakeLists.txt $(filter device/%,$(NATIVE)) | $(BIN)/pip
	$(BIN)/pip install --quiet "scikit-build-core>=0.11" "nanobind>=2.4" cmake ninja
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

.venv/test-tools: pyproject.toml | .venv/installed
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[test]"
	touch $@
