PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
LAYERS := scripts serve models ops device
NATIVE := $(shell find device tests -name '*.cpp' -o -name '*.h')
TREE := build/tree

.PHONY: serve test test-full lint format

serve: .venv/installed
	$(BIN)/ringmill serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -m "not full"

test-full: .venv/installed .venv/test-tools
	$(BIN)/pytest -m full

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
