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
PYTHON_BUILD = $(abspath build/$(PYTHON_PRESET))

ifeq ($(origin PYTHON), undefined)
PYTHON = $(VENV)/bin/python
environment = tests/python/environment.sh $(VENV)
else
environment = @true
endif

# $(call pytest,SELECTION) gives the arguments with which an interpreter runs those tests. Status 5
# means that none was selected, which is a failure unless ARGS have narrowed the selection.
pytest = -m pytest --junitxml=$(REPORTS)/$@.xml $(1) $(if $(ARGS),$(ARGS) || [ $$? = 5 ])

# Without cached bytecode, each of vLLM's processes takes several times as long to start.
vllm_python = PYTHONDONTWRITEBYTECODE= PYTHONPATH=$(PYTHON_BUILD)/python $(VLLM_VENV)/bin/python

.PHONY: python-environment python-environment-heavy python-build python-bench python-test-cuda
.PHONY: python-test-vllm python-bench-vllm python-bench-trl
.PHONY: python-test-light python-test-light-sim python-test-heavy python-test-heavy-sim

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

python-test: python-test-light python-test-light-sim
python-test-all: python-test python-test-heavy python-test-heavy-sim
python-test-all: python-test-cuda python-test-vllm

python-test-light python-test-light-sim: marks = not heavy
python-test-heavy python-test-heavy-sim: marks = heavy
python-test-heavy python-test-heavy-sim: python-environment-heavy

python-test-light python-test-heavy: python-build
	PYTHONPATH=$(PYTHON_BUILD)/python $(PYTHON) $(call pytest,-m "$(marks)")

python-test-light-sim python-test-heavy-sim: python-build
	if [ -d $(PYTHON_BUILD)/python-sim ]; then \
	    PYTHONPATH=$(PYTHON_BUILD)/python-sim $(PYTHON) $(call pytest,-m "gpu and $(marks)"); \
	else \
	    echo "Skipped the GPU's tests on the simulator: without nvcc there is none."; \
	fi

python-test-cuda: python-build
	if [ -d $(PYTHON_BUILD)/python-sim ]; then \
	    tests/python/environment.sh $(CUDA_VENV) cuda || exit; \
	    PYTHONPATH=$(PYTHON_BUILD)/python-sim $(CUDA_VENV)/bin/python $(call pytest,-m gpu); \
	else \
	    echo "Skipped the tests with PyTorch's CUDA build: without nvcc there is no simulator."; \
	fi

python-test-vllm: python-build
	if [ "$$(uname -m)" = x86_64 ] && command -v micromamba > /dev/null; then \
	    tests/python/environment.sh $(VLLM_VENV) vllm || exit; \
	    $(vllm_python) $(call pytest,tests/python/test_vllm_real*.py); \
	else \
	    echo "Skipped the tests with vLLM: its build for the CPU needs x86-64 and micromamba."; \
	fi

python-bench-vllm: python-build
	tests/python/environment.sh $(VLLM_VENV) vllm
	$(vllm_python) bench/vllm_update.py $(ARGS)

python-bench-trl: python-build
	tests/python/environment.sh $(VLLM_VENV) vllm
	$(vllm_python) bench/trl_stall.py $(ARGS)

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
