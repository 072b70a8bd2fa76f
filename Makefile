PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test export docs

demo: .venv/installed
	"$(BIN)/medcl" demo --out medcl-demo

test: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	MEDCL_PROGRESS=0 "$(BIN)/nbdev-test" --n-workers 0
	"$(BIN)/pytest" -q -rs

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
