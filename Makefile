PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find runtime executors guards -name '*.py'))

# Compiling every installed module would take minutes, so each is compiled when it is first used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve soak test test-cuda test-gpu test-portable test-oldest test-all test-threads lint bench link clean

demo: link
	$(BIN)/python examples/code_census.py $(if $(FOLDER),"$(FOLDER)")

serve: $(VENV)/serve.stamp link
	$(BIN)/python examples/embedding_server.py $(ARGS)

soak: $(VENV)/test.stamp link
	$(BIN)/python tests/soak.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 -m "not gpu" $(ARGS)

# The real CuPy and torch on a stand-in for the driver: each alone, and then both.
test-cuda:
	$(MAKE) VENV=.venv-cuda .venv-cuda/cuda.stamp link
	for only in cupy torch; do \
		.venv-cuda/bin/python tests/stand_in --only $$only -- -m pytest -n 2 -rfE -m gpu $(ARGS) || exit; \
	done
	.venv-cuda/bin/python tests/stand_in -- -m pytest -n 2 -m gpu $(ARGS)

# The process pool's tests once more, with the calls that only Linux has hidden.
PORTABLE = tests/executors tests/guards/test_process_settings.py tests/runtime/test_host_faults.py
# These check a memfd, that a worker has no second thread, and the kernel's kill of a busy worker.
LINUX_ONLY = containers_dev_shm or keep_to_a_workers_share or takes_a_worker_that_holds_the_gil
test-portable: $(VENV)/test.stamp link
	PYTHONPATH=$(CURDIR)/tests/support/not_linux \
		$(BIN)/pytest -n 2 -m "not gpu" -k "not (dask or $(LINUX_ONLY))" $(PORTABLE) $(ARGS)

# On a real GPU, in a new environment with CuPy. CUDA=13 for the other driver.
CUDA ?= 12
test-gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/light.stamp link
	.venv-gpu/bin/pip install -q "cupy-cuda$(CUDA)x[ctk]" llvmlite scipy
	.venv-gpu/bin/python tools/check_gpu.py $(ARGS)

# The oldest supported version of each library. Some have no builds for Python 3.12 or later.
# One test is left out, since it calls a method that is new in psutil 6.
test-oldest:
	$(MAKE) VENV=.venv-oldest .venv-oldest/oldest.stamp link
	.venv-oldest/bin/pytest -n 2 -m "not gpu" -k "not nothing_listens" $(ARGS)
	.venv-oldest/bin/python tests/stand_in -- -m pytest -n 2 -m gpu $(ARGS)
	$(MAKE) VENV=.venv-oldest-fusion .venv-oldest-fusion/oldest-fusion.stamp link
	.venv-oldest-fusion/bin/pytest -n 2 tests/fusion $(ARGS)

# The newest Python, with and without the GIL, from conda-forge. These targets need micromamba.
test-all: test test-portable test-cuda test-oldest test-on-python test-on-python-freethreading

test-on-%: env-of-%
	.venv-$*/bin/pytest -n 2 $(ARGS)

env-of-%:
	[ -d .venv-conda-$* ] || micromamba create -q -y -p $(CURDIR)/.venv-conda-$* -c conda-forge $* pip
	$(MAKE) PYTHON=.venv-conda-$*/bin/python VENV=.venv-$* .venv-$*/light.stamp link

# The concurrency tests without the GIL, and then with one that changes threads at every chance.
CONCURRENT = tests/executors tests/runtime tests/graph tests/guards tests/test_soak.py
test-threads: env-of-python-freethreading
	for gil in 0 1; do \
		PYTHON_GIL=$$gil PYTHONPATH=$(CURDIR)/tests/support/tiny_switch_interval \
			.venv-python-freethreading/bin/pytest -n 2 $(CONCURRENT) $(ARGS) || exit; \
	done

lint: $(VENV)/test.stamp link
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p towline

bench: $(VENV)/bench.stamp link
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: $(wildcard requirements/*.txt) | $(BIN)/python
	$(BIN)/pip install -q --no-compile -r requirements/$*.txt
	touch $@

# A strict editable install is a tree of links, so it is made again when the list of files changes.
link: | $(BIN)/python
	@state="$$(echo $(SOURCES) | cat - pyproject.toml | cksum)"; \
	if [ ! -d build ] || [ "$$state" != "$$(cat $(VENV)/linked 2>/dev/null)" ]; then \
		$(BIN)/pip install -q -e . --config-settings editable_mode=strict && \
		echo "$$state" > $(VENV)/linked; \
	fi

clean:
	rm -rf .venv* build dist out *.egg-info .*_cache
