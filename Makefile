PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find runtime executors guards -name '*.py'))

.PHONY: demo test lint bench link clean

demo: link
	$(BIN)/python examples/code_census.py $(if $(FOLDER),"$(FOLDER)")

test: lint
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/test.stamp link
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p towline

bench: $(VENV)/bench.stamp link
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: $(wildcard requirements/*.txt) | $(BIN)/python
	$(BIN)/pip install -q -r requirements/$*.txt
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
