PYTHON ?= python3
# TORCH=cpu takes torch's build without CUDA, which is much smaller on Linux.
TORCH ?= default
CPU_WHEELS := https://download.pytorch.org/whl/cpu
BIN := $(CURDIR)/.venv/bin
COLAB := $(CURDIR)/_build/.colab-kernel
READY := .venv/.ready
export PATH := $(BIN):$(PATH)
# The models are tiny: more threads only fight over the cores.
ONE_THREAD := OMP_NUM_THREADS=1
PYTEST := $(ONE_THREAD) $(BIN)/python -m pytest -n 2 --dist loadgroup
LIBRARY_TESTS := $(addprefix tests/,capture analysis fixing views adapters lessons places live)
# A failing chapter stops the build, and a run on a GPU must leave its record all the same.
ifneq ($(filter test test-all,$(MAKECMDGOALS)),)
OR_RECORD := || { echo "The build failed. Running the notebooks to record what passes."; $(PYTEST) notebooks; exit 1; }
endif

.PHONY: book test test-fast test-all test-torch test-colab test-wine lint lab workshop slides notebooks benchmarks pictures-work

book: pictures-work  ## Run every notebook and write the site to _build/html
	@echo "Running every notebook. This takes a few minutes."
	rm -rf _build/html _build/.doctrees _build/jupyter_execute
	$(ONE_THREAD) $(BIN)/jupyter-book build . --all --warningiserror --keep-going --quiet $(OR_RECORD)
	@echo "The book is built. Open _build/html/index.html."

test: book  ## The notebooks, the library, and the site in a browser if there is one
	$(PYTEST) -m "not environments and not thorough"

test-fast: $(READY)  ## The library alone: no book and no browser
	$(PYTEST) -q -m "not slow and not thorough" $(LIBRARY_TESTS)

test-all: test  ## Also the thorough tests, and those that need another environment or release
	$(PYTEST) -m "environments or thorough" tests

test-torch: $(READY)  ## The library's tests on four other versions of torch
	$(BIN)/python -m tools.other_torch

test-colab: $(READY)  ## Repairing a notebook, in a kernel with Colab's versions
	test -e $(COLAB) || micromamba create --quiet --yes --prefix $(COLAB) --channel conda-forge python=3.13 pip
	$(COLAB)/bin/python -m pip install --quiet --no-compile -r tests/environments/colab.txt 'torch==2.11.*' numpy tqdm scikit-learn graphviz cloudpickle
	BACKWARD_TWICE_KERNEL=$(COLAB)/bin/python $(PYTEST) tests/live

test-wine: $(READY)  ## The command line on Python and torch for Windows, under Wine
	$(BIN)/python -m tools.wine
	$(ONE_THREAD) $(BIN)/python -m pytest tests/wine

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tools tests benchmarks book workshop notebooks/src conftest.py
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(READY)  ## Open the chapters in JupyterLab
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/01-what-backward-frees.ipynb

workshop: book  ## Write _build/backward-twice-workshop.zip
	$(ONE_THREAD) $(BIN)/python -m tools.workshop.archive

slides: $(READY)  ## Write only the two decks, into _build/slides
	$(ONE_THREAD) $(BIN)/python -m tools.workshop.slides

notebooks: $(READY)  ## Derive notebooks/*.ipynb and the README's picture
	$(BIN)/python -m tools.book.chapters
	$(BIN)/python -m tools.book.readme_picture

benchmarks: $(READY)
	$(BIN)/python benchmarks/watch.py
	$(BIN)/python benchmarks/draw.py
	$(BIN)/python benchmarks/diagnosis.py
	$(ONE_THREAD) $(BIN)/python benchmarks/fix.py
	$(ONE_THREAD) $(BIN)/python benchmarks/files.py
	$(ONE_THREAD) $(BIN)/python -m benchmarks.patches
	$(ONE_THREAD) $(BIN)/python -m benchmarks.notebooks

pictures-work: $(READY)
	@$(BIN)/python -m backward_twice doctor --only pictures

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) tools/before_installing.py $(TORCH)
	$(PYTHON) -m venv .venv
ifeq ($(TORCH),cpu)
	$(BIN)/python -m pip install --index-url $(CPU_WHEELS) --no-deps --constraint requirements.txt torch
endif
	$(BIN)/python -m pip install -r requirements.txt -e .
	touch $@
