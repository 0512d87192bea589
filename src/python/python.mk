# The Python targets of the Makefile.
#
# The tests run in $(VENV), which is made on first use and takes its PyTorch from python3 if that
# has one. PYTHON=path/to/python names an interpreter that has everything already instead.
# `make test-all` also runs the GPU's tests with PyTorch's CUDA build, from $(CUDA_VENV),
# and those with a real vLLM, from $(VLLM_VENV).

VENV ?= .test-venv
CUDA_VENV ?= .test-venv-cuda
VLLM_VENV ?= .test-venv-vllm
PYTHON_PRESET ?= default
ALL_MARKS ?= heavy or not heavy
PYTHON_BUILD = $(abspath build/$(PYTHON_PRESET))

ifeq ($(origin PYTHON), undefined)
PYTHON = $(VENV)/bin/python
environment = tests/python/environment.sh $(VENV)
else
environment = @true
endif

# $(call pytest,MARKS) runs those tests, and then the GPU's among them on the simulator if it exists.
# Status 5 means that none is among them.
define pytest
	PYTHONPATH=$(PYTHON_BUILD)/python $(PYTHON) -m pytest -m "$(1)" $(ARGS)
	if [ -d $(PYTHON_BUILD)/python-sim ]; then \
	    PYTHONPATH=$(PYTHON_BUILD)/python-sim $(PYTHON) -m pytest -m "gpu and ($(1))" $(ARGS) \
	        || [ $$? = 5 ]; \
	fi
endef

# Without cached bytecode, each of vLLM's processes takes several times as long to start.
vllm_python = PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(PYTHON_BUILD)/python $(VLLM_VENV)/bin/python

.PHONY: python-environment python-environment-heavy python-build python-bench python-test-cuda
.PHONY: python-test-vllm python-bench-vllm

python-environment:
	$(environment)

python-environment-heavy:
	$(environment) heavy

# The environment's interpreter is sure to have headers, which the system's may lack. -U forgets
# those of an interpreter found earlier, which CMake would keep and then refuse as a mismatch.
python-build: python-environment
	cmake --preset $(PYTHON_PRESET) -U '_Python_*' \
	    -D Python_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" > /dev/null
	cmake --build $(PYTHON_BUILD) --parallel $(JOBS)

python-test: python-build
	$(call pytest,not heavy)

python-test-all: python-environment-heavy python-build
	$(call pytest,$(ALL_MARKS))
	$(MAKE) python-test-cuda python-test-vllm --assume-old=python-build

python-test-cuda: python-build
	if [ -d $(PYTHON_BUILD)/python-sim ]; then \
	    tests/python/environment.sh $(CUDA_VENV) cuda || exit; \
	    PYTHONPATH=$(PYTHON_BUILD)/python-sim $(CUDA_VENV)/bin/python -m pytest -m gpu $(ARGS) \
	        || [ $$? = 5 ]; \
	else \
	    echo "Skipped the tests with PyTorch's CUDA build: without nvcc there is no simulator."; \
	fi

python-test-vllm: python-build
	if [ "$$(uname -m)" = x86_64 ] && command -v micromamba > /dev/null; then \
	    tests/python/environment.sh $(VLLM_VENV) vllm || exit; \
	    $(vllm_python) -m pytest tests/python/test_vllm_real.py $(ARGS) || [ $$? = 5 ]; \
	else \
	    echo "Skipped the tests with vLLM: its build for the CPU needs x86-64 and micromamba."; \
	fi

python-bench-vllm: python-build
	tests/python/environment.sh $(VLLM_VENV) vllm
	$(vllm_python) bench/vllm_update.py $(ARGS)

python-bench: python-environment-heavy python-build
	PYTHONPATH=$(PYTHON_BUILD)/python $(PYTHON) bench/weight_sync.py $(ARGS)
	$(if $(ARGS),,PYTHONPATH=$(PYTHON_BUILD)/python $(PYTHON) bench/trees.py)

python-lint: python-environment
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

python-format: python-environment
	$(PYTHON) -m ruff check --fix-only --quiet
	$(PYTHON) -m ruff format
