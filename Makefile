PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find runtime executors guards -name '*.py'))

# Compiling every installed module would take minutes, so each is compiled when it is first used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve soak test test-gpu test-all test-threads lint bench link clean

demo: link
	$(BIN)/python examples/code_census.py $(if $(FOLDER),"$(FOLDER)")

serve: $(VENV)/serve.stamp link
	$(BIN)/python examples/embedding_server.py $(ARGS)

soak: $(VENV)/test.stamp link
	$(BIN)/python tests/soak.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 $(ARGS)

# CUDA=13 for the other driver. Tests that need torch skip unless its CUDA build is installed.
CUDA ?= 12
test-gpu:
	$(MAKE) VENV=.venv-gpu .venv-gpu/light.stamp link
	.venv-gpu/bin/pip install -q "cupy-cuda$(CUDA)x[ctk]" llvmlite scipy
	.venv-gpu/bin/pytest -m gpu $(ARGS)

# The newest Python, with and without the GIL, from conda-forge. These targets need micromamba.
test-all: test test-on-python test-on-python-freethreading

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
