# Every target sets up .venv for itself, so a fresh clone needs only Python 3.11 or later.

PYTHON ?= python3
# `auto` tries torch's small CPU build where there is no NVIDIA driver; `default` never does.
TORCH ?= auto
BIN := .venv/bin

.DEFAULT_GOAL := help
.PHONY: help demo check test lint soak schemas constraints clean venv venv-dev

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' Makefile | sed 's/%   /NAME/'

# Compiling only what the demo imports is much quicker than compiling all of .venv.
demo: export PYTHONDONTWRITEBYTECODE =
demo: venv ## Run the whole life of two real small models
	$(BIN)/tiltyard demo $(ARGS)

check: lint ## Lint, then run the quick tests that need no server
	$(BIN)/python -m pytest --numprocesses=auto -m "not server and not slow and not soak" $(ARGS)

test: lint ## Lint, then run the tests; ARGS="-k safety" goes to pytest
	$(BIN)/python -m pytest $(ARGS)

lint: venv-dev ## Check style, formatting, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: venv-dev ## Run the long campaigns that `make test` leaves out
	$(BIN)/python -m pytest -m soak $(ARGS)

bench-%: venv-dev ## Run benchmarks/NAME.py
	$(BIN)/python -m benchmarks.$(subst -,_,$*) $(ARGS)

schemas: venv ## Write the JSON Schemas, asyncapi.yaml and the settings page again
	$(BIN)/python -m tiltyard_schemas.generate schemas
	$(BIN)/python -m tiltyard_chassis.settings.generate docs/settings.md

constraints: ## Pin what .venv holds now, and any new dependency, in constraints.txt
	$(BIN)/python scripts/pin.py $(ARGS)

clean: ## Remove .venv, the tests' tools and the caches
	rm -rf .venv .tools dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find . -name .git -prune -o -name __pycache__ -prune -exec rm -rf {} +

venv: ## Only install Tiltyard into .venv
	@$(BOOTSTRAP)

venv-dev:
	@$(BOOTSTRAP) --dev

BOOTSTRAP = command -v $(PYTHON) >/dev/null \
	|| { echo "Tiltyard needs Python 3.11 or later, and there is no $(PYTHON). Install it, or name yours with PYTHON=/path/to/python." >&2; exit 2; }; \
	$(PYTHON) scripts/bootstrap.py --torch $(TORCH)
