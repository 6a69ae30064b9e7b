# demo, test, lint and wheels set up their own environment in $(VENV). build uses $(PYTHON) as it is.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
TESTS ?= tests
WHEEL_PYTHONS ?= python3.10 python3.11 python3.12 python3.13

BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --constraint .ci/constraints.txt
SITE_PACKAGES = $(shell $(BIN)/python -c 'import site; print(site.getsitepackages()[0])')
CPP_FILES = $(shell find csrc tests benchmarks -regex '.*\.\(h\|cpp\|cu\|cuh\)')
# clang-tidy reads the host's files as one, so it parses the system headers once. Its analyser enters
# included sources only from a file of this name.
HOST_UNIT := build/UnifiedSource.cpp

.PHONY: demo test test-install lint wheels build venv-build interpreter clean

demo: $(VENV)/.has-package
	$(BIN)/python examples/demo.py

# malloc keeps what is freed, which saves the page faults of every large tensor.
test: export MALLOC_MMAP_THRESHOLD_ := 1000000000
test: export MALLOC_TRIM_THRESHOLD_ := 1000000000
test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(TESTS)

# Installs the package in every documented way. It downloads two versions of torch.
test-install: $(VENV)/.has-test
	$(BIN)/python -m pytest -m install --durations 0 tests/host/test_install.py

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ninja -f build/build.ninja -t compdb object >build/compile_commands.json
	printf '#include "../%s" // NOLINT(bugprone-suspicious-include)\n' csrc/host/*.cpp >$(HOST_UNIT)
	ls $(HOST_UNIT) csrc/bindings/*.cpp | xargs -n 1 -P $(WORKERS) $(BIN)/clang-tidy --quiet -p build

# Every Python builds in one unpacked sdist and borrows the tools of $(VENV), so the kernels are
# compiled once. They are for CUDA 12, which newer drivers load too.
wheels: export B200_ATTN_COMPILER ?= pypi-12
wheels: export B200_ATTN_WERROR ?= 1
wheels: $(VENV)/.has-tools
	for python in $(WHEEL_PYTHONS); do $$python --version || exit; done
	rm -rf build/wheels
	$(BIN)/python setup.py --quiet sdist --dist-dir build/wheels
	tar --extract --strip-components 1 --directory build/wheels --file build/wheels/*.tar.gz
	for python in $(WHEEL_PYTHONS); do \
	  PATH="$$PATH:$(abspath $(BIN))" PYTHONPATH="$(SITE_PACKAGES)" \
	  $$python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist build/wheels || exit; \
	done
	cp build/wheels/*.tar.gz dist

build:
	$(PYTHON) setup.py --quiet build_ext --inplace

venv-build: $(VENV)/.has-tools
	$(BIN)/python setup.py --quiet build_ext --inplace

# The tests would build it on first use.
interpreter:
	$(PYTHON) tests/ptx_interpreter/library.py

clean:
	rm -rf build dist *.egg-info b200_attn/*.so tests/support/*.so

$(VENV)/.has-tools: .ci/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) ninja numpy pybind11 'setuptools>=70.1' torch
	touch $@

$(VENV)/.has-package: pyproject.toml $(VENV)/.has-tools | venv-build
	$(PIP_INSTALL) --no-build-isolation --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.has-tools | venv-build
	$(PIP_INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@

# para-attn may come only as source, which needs build tools of its own and so an isolated build.
$(VENV)/.has-test: $(VENV)/.has-para-attn
$(VENV)/.has-para-attn: $(VENV)/.has-tools
	$(PIP_INSTALL) --no-deps para-attn
	touch $@

# One pip for all three. It downloads while `venv-build` compiles, and then waits for that build.
$(VENV)/.has-all: pyproject.toml $(VENV)/.has-para-attn
	$(PIP_INSTALL) --no-build-isolation --editable '.[test,lint]'
	touch $@ $(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-package
