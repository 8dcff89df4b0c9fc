PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet -c .ci/constraints.txt
ECOSYSTEM := .venv-ecosystem
SEAWEEDFS := .seaweedfs

# Files start in the order that they are collected. The short ones, in tests/unit, come last, so the workers end together.
BY_FILE := --dist loadfile --no-loadscope-reorder
TEST_WORKERS ?= 2
# Through real servers: the same batches as DataLoader, the recorded orders, and resuming from the recorded states.
SMOKE := tests/integration/loading/test_parity.py tests/integration/loading/test_golden.py
# Finding every installed plugin takes seconds in each process.
FEW_PLUGINS := --disable-plugin-autoload -p xdist.plugin -p pytest_timeout -p _hypothesis_pytestplugin
# A third of the installed source, of which the tests import next to nothing.
UNUSED := /(tests|ray/(rllib|data|serve)|transformers/models/(?!auto)\w+)/

.PHONY: demo test test-quick test-ecosystem bytecode lint bench constraints

demo: .venv/server
	$(BIN)/batchwire demo

test: bytecode
	$(BIN)/pytest -n $(TEST_WORKERS) $(BY_FILE) $(FEW_PLUGINS) --ignore tests/ecosystem

test-quick: bytecode
	$(BIN)/pytest -n 2 $(BY_FILE) $(FEW_PLUGINS) $(SMOKE) tests/unit

# uv compiles nothing, so without written bytecode every process would compile torch again.
# For some of them only: make test-ecosystem ARGS="-k monai"
test-ecosystem: $(ECOSYSTEM)/ready
	PYTHONDONTWRITEBYTECODE= BATCHWIRE_TEST_ALL_LIBRARIES=1 \
	  $(ECOSYSTEM)/bin/pytest -n $(TEST_WORKERS) $(BY_FILE) $(FEW_PLUGINS) tests/ecosystem $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, every process that the tests start would otherwise compile the source again.
bytecode: .venv/dev
	@$(BIN)/python -m compileall -q client server tests/support

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For some of them only: make bench ARGS="pad large --only batchwire,dataloader"
bench: .venv-bench/ready .venv-tf/ready
	PYTHONDONTWRITEBYTECODE= .venv-bench/bin/python -m tests.benchmarks $(ARGS)

constraints:
	{ echo "# The development environment. Regenerate with: make constraints"; \
	  $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > .ci/constraints.txt
	pins=$$($(ECOSYSTEM)/bin/python -m pip freeze --exclude-editable --exclude uv) && \
	  printf '%s\n' "# The environment of tests/ecosystem. Regenerate with: make constraints" "$$pins" \
	  | sed 's/+cpu$$//' > .ci/constraints-ecosystem.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "batchwire needs Python 3.11 or later")'
	$(PYTHON) -m venv .venv

.venv/server: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[server]'
	@touch $@

# pip would compile everything, on one core. Like pip, this passes over files that are written for a later Python.
.venv/dev: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(INSTALL) --no-compile -e '.[server,dev]'
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '$(UNUSED)' .venv/lib || true
	@touch $@ .venv/server

# It takes 7 GB on Linux, where PyPI's torch comes with CUDA. uv installs that several times faster than pip.
$(ECOSYSTEM)/ready: pyproject.toml .ci/constraints-ecosystem.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'uv>=0.9,<0.14'
	$(@D)/bin/uv --quiet --no-cache pip install --python $(@D) -c .ci/constraints-ecosystem.txt -e '.[ecosystem]'
	@touch $@

# The S3 server of tests/integration/sources/test_s3.py, which skips without it. Needs micromamba.
$(SEAWEEDFS)/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/$(SEAWEEDFS) --override-channels -c conda-forge seaweedfs=4.18

# The usual pins, but with torchvision and its torch as tests/ecosystem has them.
.venv-bench/ready: pyproject.toml .ci/constraints.txt .ci/constraints-ecosystem.txt
	$(PYTHON) -m venv $(@D)
	{ grep -v '^torch==' .ci/constraints.txt; grep -E '^torch(vision)?==' .ci/constraints-ecosystem.txt; } > $(@D)/pins
	$(@D)/bin/python -m pip install --quiet 'uv>=0.9,<0.14'
	$(@D)/bin/uv --quiet --no-cache pip install --python $(@D) -c $(@D)/pins -e '.[bench]'
	@touch $@

# TensorFlow's pins clash with the other peers', and it has no build for some machines: the run then skips it.
.venv-tf/ready:
	$(PYTHON) -m venv $(@D)
	-$(@D)/bin/python -m pip install --quiet tensorflow-cpu pillow psutil && touch $@
