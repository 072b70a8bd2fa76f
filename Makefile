PYTHON ?= python3
WORKERS ?= 2
NEWEST ?= none
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-oldest lint suite export docs

demo: .venv/installed
	"$(BIN)/medcl" demo --out medcl-demo

test: .venv/installed
	@$(MAKE) --no-print-directory --keep-going -j2 lint suite

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

# The notebooks and tests/. The models are tiny, so each worker takes one thread.
suite: .venv/installed
	"$(BIN)/python" -m compileall -q medcl_nb
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 "$(BIN)/pytest" -q -rsfE \
		-n $(WORKERS) --dist loadgroup --no-loadscope-reorder --durations 15

# The guides, with each dependency at its floor in pyproject.toml. Name those to
# leave at their newest as NEWEST='torch|transformers'.
test-oldest:
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	sed -nE '/^dependencies/,/^]/s/^ *"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml \
		| grep -vE '^($(NEWEST))==' > .venv-oldest/floors.txt
	.venv-oldest/bin/pip install --quiet -c .venv-oldest/floors.txt -e ".[flower]" nbdev pytest pytest-xdist
	PATH="$(CURDIR)/.venv-oldest/bin:$$PATH" OMP_NUM_THREADS=1 \
		.venv-oldest/bin/python -m pytest -q tests/test_notebooks.py -k guides/

# After editing a notebook.
export: .venv/installed
	"$(BIN)/ruff" format .
	"$(BIN)/nbdev-clean"
	"$(BIN)/nbdev-export"

# Without Quarto on the path, nbdev would try to install it with sudo.
docs: .venv/installed
	@if command -v quarto >/dev/null; then \
		"$(BIN)/nbdev-docs"; \
	elif command -v micromamba >/dev/null; then \
		{ test -x .quarto-env/bin/quarto || micromamba create -y -q -p ./.quarto-env -c conda-forge quarto; } \
		&& micromamba run -p ./.quarto-env "$(BIN)/nbdev-docs"; \
	else \
		echo "make docs needs Quarto (https://quarto.org) or micromamba." >&2; exit 2; \
	fi

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet -c constraints.txt -e ".[dev]"
	touch $@
