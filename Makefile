# Short names for the usual work. CMake does the building, in build/PRESET: see CMakePresets.json.
#
#   make            the libraries and the command, in build/release
#   make demo       runs a learner and actors; ARGS="model.safetensors --actors 5" are passed on
#   make test       the C tests, then the Python tests
#   make test-all   those, and the tests that need a download or a large package, such as
#                   PyTorch's CUDA build, which runs on the simulator
#   make test-host  the C tests of a build without CUDA, and the kernels for Arm
#   make sanitize   the C tests under ASan and UBSan, then under TSan
#   make soak       10,000 random kills, a million publishes, and every step of every fault sweep
#   make fuzz       each libFuzzer target for FUZZ_SECONDS; needs clang
#   make bench      the C benchmarks, weightcast against its peers (which ARGS go to), and each feature
#   make gpu-check  on a machine with a GPU: tests, profiles and timings, in one report
#   make lint       clang-format, clang-tidy, ruff and mypy
#   make format     rewrites the sources as lint wants them
#   make clean      removes build/

JOBS ?= $(shell nproc)
TEST_JOBS ?= 2
FUZZ_SECONDS ?= 60
# Each run of CTest or pytest leaves a JUnit report here, named after its target.
REPORTS = $(CURDIR)/build/reports
FUZZ_TARGETS := $(notdir $(wildcard tests/fuzz/seeds/*))
C_FOLDERS := $(wildcard include kernels src tests bench docs)
C_FILES = $(shell find $(C_FOLDERS) -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')

# Each recipe is parallel inside, and two of them may share a build folder.
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

.PHONY: all demo test test-all test-c test-host sanitize lint lint-c format clean
.PHONY: bench soak fuzz gpu-check
.PHONY: python-test python-test-all python-lint python-format

all: build-release

demo: build-release
	build/release/weightcast demo $(ARGS)

test: test-c python-test
test-all: test-c python-test-all
test-c: ctest-default
test-host: ctest-host
sanitize: ctest-asan ctest-tsan
lint: lint-c python-lint

bench: python-environment-heavy python-build
	$(PYTHON_BUILD)/bench/bench_copy
	$(PYTHON_BUILD)/bench/bench_readers
	PYTHONPATH=$(PYTHON_BUILD)/python $(PYTHON) bench/compare.py $(ARGS)
	$(if $(ARGS),,PYTHONPATH=$(PYTHON_BUILD)/python $(PYTHON) bench/interfaces.py)

soak: build-quick
	SOAK_KILLS=10000 SOAK_PUBLISHES=100000 SWEEP_ALL=1 ctest --test-dir build/quick \
	  --parallel $(TEST_JOBS) --label-regex 'soak|sweep' --verbose --no-tests=error

fuzz: $(FUZZ_TARGETS:%=fuzz-%)

# What a run finds stays in build/fuzz: the inputs that it goes on from, and any that crashed.
fuzz-%: configure-fuzz
	cmake --build build/fuzz --parallel $(JOBS) --target fuzz_$*
	mkdir -p build/fuzz/corpus/$*
	export WEIGHTCAST_DIR=$$(mktemp -d -p /dev/shm) && trap 'rm -r $$WEIGHTCAST_DIR' EXIT && \
	  build/fuzz/tests/fuzz/fuzz_$* -max_total_time=$(FUZZ_SECONDS) -timeout=30 -max_len=1024 \
	  -artifact_prefix=build/fuzz/ build/fuzz/corpus/$* tests/fuzz/seeds/$*

# clang-tidy takes the files and their flags from the build with tests.
lint-c: configure-default
	@clang-format --dry-run --Werror $(C_FILES)
	cmake -D BUILD=build/default -D JOBS=$(JOBS) -P cmake/tidy.cmake

format: python-format
	@clang-format -i $(C_FILES)

# In the user's own Python, whose PyTorch may have CUDA: the tests' environment needs a network.
gpu-check:
	$(if $(filter file,$(origin PYTHON)),python3,$(PYTHON)) bench/gpu/check.py $(ARGS)

clean:
	rm -rf build

configure-%:
	cmake --preset $* > /dev/null

build-%: configure-%
	cmake --build build/$* --parallel $(JOBS)

# By default TSan sleeps a second at the exit of each process that still has a thread of the library.
ctest-tsan: export TSAN_OPTIONS ?= atexit_sleep_ms=10

# The SPIN models and the kernels for Arm do not depend on the build, so each runs in only one.
ctest-default: CTEST_ARGS = --exclude-regex '\.neon$$'
ctest-host: CTEST_ARGS = --label-exclude model

# The report keeps all that a suite printed, since only that tells which of its cases were skipped.
ctest-%: build-%
	ctest --test-dir build/$* --parallel $(TEST_JOBS) --output-on-failure --no-tests=error \
	  $(CTEST_ARGS) --output-junit $(REPORTS)/$@.xml --test-output-size-passed 0

-include src/python/python.mk
