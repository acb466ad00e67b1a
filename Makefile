PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
FLOORS := .venv-floors
PYTEST := -m pytest --numprocesses auto --maxprocesses 8

.PHONY: setup setup-floors demo test test-slow test-quick test-floors lint docs

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/reeltrain demo

test: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python $(PYTEST) --dist loadfile -m "not slow"

test-slow: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python $(PYTEST) --dist loadfile -m slow

# The main job, on `tiny` and with a LoRA on Wan: recipes, data, training, resuming, sampling, export and a stored run.
QUICK_TESTS := tests/recipe/test_recipe.py tests/data/test_clips.py tests/training/test_resume.py \
	tests/training/test_auto_precision.py tests/encoders/test_dct.py tests/families/wan/test_against_diffusers.py \
	tests/formats/test_released.py "tests/families/test_contract.py::test_contract[wan-lora-export]"
test-quick: $(INSTALLED)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python $(PYTEST) --dist loadfile $(QUICK_TESTS)

# The oldest versions that pyproject.toml allows. EXTRAS="8bit wandb" adds those of extras.
# On Linux that torch is a CUDA build, which takes 5 GB on disk.
setup-floors: $(FLOORS)/.installed$(subst $() ,-,$(EXTRAS))

$(FLOORS)/.installed$(subst $() ,-,$(EXTRAS)): $(INSTALLED) .ci/floors.py
	$(BIN)/python .ci/floors.py $(FLOORS) $(EXTRAS)
	touch $@

# glibc overwrites freed memory here, so that reading a buffer after its owner is gone fails every time.
FLOOR_TESTS := tests/formats/test_released_families.py tests/weights/test_from_the_hub.py tests/media/test_formats.py \
	tests/manifests/test_textfile.py tests/manifests/test_tables.py tests/recipe/test_recipe.py \
	tests/model/test_sampled_kernels.py
# UDiT and Fun control are left out of the graph-break tests, since Open-Sora-Plan and Wan have the same blocks.
test-floors: setup-floors
	PYTHONDONTWRITEBYTECODE= MALLOC_PERTURB_=165 $(FLOORS)/bin/python $(PYTEST) --dist loadfile \
		-k "not samples_as_it_did" $(FLOOR_TESTS)
	PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(FLOORS)/torch-only DYNAMIC_SHAPES=1 $(BIN)/python $(PYTEST) \
		-k "not udit and not fun-control" tests/training/test_graph_breaks.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m reeltrain.recipe.reference docs
