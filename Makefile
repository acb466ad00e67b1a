PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup demo test test-floors lint docs

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/reeltrain demo

test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile

# The oldest versions that pyproject.toml allows, torch aside. EXTRAS="8bit wandb" adds those of extras.
# glibc overwrites freed memory here, so that reading a buffer after its owner is gone fails every time.
FLOOR_TESTS := tests/formats/test_released_families.py tests/weights/test_from_the_hub.py tests/media/test_formats.py \
	tests/manifests/test_textfile.py tests/manifests/test_tables.py tests/recipe/test_recipe.py
test-floors: $(INSTALLED)
	$(BIN)/python .ci/floors.py .venv-floors $(EXTRAS)
	PYTHONDONTWRITEBYTECODE= MALLOC_PERTURB_=165 .venv-floors/bin/python -m pytest -k "not samples_as_it_did" $(FLOOR_TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m reeltrain.recipe.reference docs
	$(BIN)/python -m reeltrain.migrate.manual docs/moving-in.md
