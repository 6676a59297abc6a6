PYTHON ?= python3
# One set of environments for each interpreter, so that `make test PYTHON=python3.13` runs on that one.
VENVS := .venvs/$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
MASTRA_VERSIONS := 1.10.0 1.51.0 1.85.0
# The versions that also run as servers. The recorder and the servers share one install of each.
APP_VERSIONS := 1.51.0 1.85.0
APP_INSTALLS := $(APP_VERSIONS:%=fixtures/recorder/%/node_modules/installed)
# `make bench-import BENCHMARKS=night_time` runs one of them.
BENCHMARKS := import_time scores_time night_time sync_growth folder_growth fetch_rate

.PHONY: test lint e2e live package fixtures bench bench-import needs-node

test: $(VENVS)/test/installed
	$(VENVS)/test/bin/python -m pytest tests

lint: $(VENVS)/lint/installed
	$(VENVS)/lint/bin/ruff check .
	$(VENVS)/lint/bin/ruff format --check .
	$(VENVS)/lint/bin/mypy --strict importer.py

e2e: $(APP_INSTALLS) $(VENVS)/e2e/installed
	$(VENVS)/e2e/bin/python -m pytest tests/e2e tests/test_kitaru.py

live: $(APP_INSTALLS) $(VENVS)/e2e/installed
	$(VENVS)/e2e/bin/python -m pytest tests/live

package:
	PYTHON='$(PYTHON)' bash .packaging/check

fixtures: $(MASTRA_VERSIONS:%=fixtures/recorder/%/node_modules/installed)
	for version in $(MASTRA_VERSIONS); do node fixtures/recorder/record.mjs $$version || exit; done
	for version in $(APP_VERSIONS); do node fixtures/recorder/app/record.mjs $$version || exit; done

bench: $(VENVS)/bench/installed
	PYTHONPATH=.:tests:tests/servers $(VENVS)/bench/bin/python tests/bench/run.py

bench-import: $(APP_INSTALLS) $(VENVS)/bench/installed
	for name in $(BENCHMARKS); do \
		PYTHONPATH=.:tests:tests/servers:tests/e2e $(VENVS)/bench/bin/python tests/bench/$$name.py || exit; \
	done

$(VENVS)/%/installed: .ci/requirements/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

%/node_modules/installed: %/package.json %/package-lock.json | needs-node
	npm ci --prefix $*
	touch $@

# The recorder uses `registerHooks`, which came with Node 22.15.
needs-node:
	@node -e 'process.exit(require("node:module").registerHooks ? 0 : 1)' 2>/dev/null \
		|| { echo 'Node 22.15 or later was not found: install it, and put it first on PATH.' >&2; exit 1; }
