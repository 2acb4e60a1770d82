# Short names for the usual CMake and pytest commands. Only `demo` may touch a real GPU.

BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

configure = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(CMAKE_FLAGS) $(2)
compile = cmake --build $(1) --parallel $(JOBS) $(2)
run_tests = ctest --test-dir $(1) --parallel $(JOBS) --output-on-failure --no-tests=error && \
  FOREFETCH_BUILD=$(1) .venv/bin/pytest -q -n $(JOBS) --dist worksteal $(2) $(PYTEST_FLAGS)

.PHONY: all demo test test-address test-thread lint format ptx gpu-build clean

# The command, the library and simgpu.
all:
	@scripts/setup build
	$(call configure,$(BUILD))
	$(call compile,$(BUILD),--target product simgpu)

demo:
	@scripts/setup build
	$(call configure,$(BUILD))
	$(call compile,$(BUILD),--target product)
	$(BUILD)/bin/forefetch demo

test:
	@scripts/setup test
	$(call configure,$(BUILD))
	$(call compile,$(BUILD))
	$(call run_tests,$(BUILD))

# The unit tests, and the process tests that stay within our own programs, under a sanitizer.
leave_out_thread = --ignore tests/process/test_profile_tools.py # The report code has one thread.
test-address test-thread: test-%:
	@scripts/setup test
	$(call configure,build-$*,-DFOREFETCH_SANITIZE=$*)
	$(call compile,build-$*)
	$(call run_tests,build-$*,-m sanitize $(leave_out_$*))

lint:
	@scripts/setup lint
	$(call configure,$(BUILD))
	scripts/lint $(BUILD)

format:
	@scripts/setup lint
	git ls-files -z '*.h' '*.c' '*.cpp' '*.cu' | xargs -0 clang-format-19 -i
	.venv/bin/ruff format

# After a change to the codec's kernels or format.
ptx:
	@scripts/setup lint
	scripts/ptx

# A small stripped tree with no managed-memory call in it, for GPUs that forbid them.
gpu-build:
	@scripts/setup build
	$(call configure,build-unmanaged,-DFOREFETCH_MANAGED=OFF -DFOREFETCH_TESTS=OFF)
	$(call compile,build-unmanaged,--target forefetch forefetch_library forefetch-demo-model \
	  conformance codec-check)
	rm -rf build-gpu
	cmake --install build-unmanaged --prefix build-gpu --component runtime --strip
	install -D -s -t build-gpu/sim build-unmanaged/sim/conformance build-unmanaged/sim/codec-check

clean:
	rm -rf build build-address build-thread build-unmanaged build-gpu build-wheel dist
