PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install sglang vllm demo test test-slow test-browser test-clients test-sandboxes test-sglang test-vllm test-hosts test-deploy test-environments test-packages test-gpu chaos bench soak lint format proto reference lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements/dev.txt scripts/install-torch.sh
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rolloutd needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "== Installing the locked packages. Unpacking them takes a minute or two."
	$(BIN)/python -m pip install --no-deps -r requirements/dev.txt
	scripts/install-torch.sh $(BIN)/python -c requirements/dev.txt
	$(BIN)/python -m pip install -q --no-deps -e .
	touch $@

demo: $(INSTALLED)
	$(BIN)/rolloutd demo $(if $(ADDRESS),--address $(ADDRESS))

# The tests start many processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q services
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist worksteal $(if $(COVERAGE),-p pytest_cov --cov)

test-slow: $(INSTALLED)
	$(BIN)/python -m compileall -q services
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "slow and not sandboxes" -n 3 --dist worksteal \
		$(if $(COVERAGE),-p pytest_cov --cov --cov-append)

test-browser: $(INSTALLED)
	$(BIN)/pytest -m browser

test-clients: $(INSTALLED)
	scripts/install-clients.sh
	$(BIN)/pytest -m clients --timeout 600

test-sandboxes: $(INSTALLED)
	$(BIN)/pytest -m sandboxes --timeout 900 -rs

sglang:
	PYTHON=$(PYTHON) scripts/sglang-cpu/install.sh

test-sglang: $(INSTALLED) sglang
	$(BIN)/pytest -m sglang --timeout 900

vllm:
	PYTHON=$(PYTHON) scripts/vllm-cpu/install.sh

test-vllm: $(INSTALLED) vllm
	OMP_NUM_THREADS=1 $(BIN)/pytest -m vllm --timeout 900 tests/inference/engines

test-hosts: $(INSTALLED) sglang
	$(BIN)/pytest -m hosts --timeout 1800 -rs

test-deploy: $(INSTALLED)
	$(BIN)/pytest -m deploy --timeout 600

test-environments: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m environments --timeout 900 --durations 6

# It installs nothing, as .venv has a torch for the CPU, and a GPU node may have no network.
test-gpu:
	PYTHONPATH=$(CURDIR)/services $(PYTHON) -m pytest -m gpu tests/gpu -v -rsP

test-packages: $(INSTALLED)
	PYTHON=$(PYTHON) scripts/test-packages.sh

chaos: $(INSTALLED)
	$(BIN)/pytest -m chaos -s -q

bench: $(INSTALLED)
	@failed=0; for name in data deltas fleet experts inference endpoint scheduling agents judge_delay pilot history search prompts sandboxes "code_judge speed"; do \
		echo "== $$name, at $$(date +%T)"; $(BIN)/python -m benchmarks.$$name || failed=1; \
	done; exit $$failed

soak: $(INSTALLED)
	$(BIN)/python -m benchmarks.soak

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	scripts/stubs.sh --check
	$(BIN)/python scripts/reference.py --check

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/buf format --write

proto: $(INSTALLED)
	scripts/stubs.sh

reference: $(INSTALLED)
	$(BIN)/python scripts/reference.py

lock: $(INSTALLED)
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		--excludes requirements/excludes.in --extra server --group dev \
		pyproject.toml requirements/torch.in -o requirements/dev.txt
	$(BIN)/uv pip compile -q --universal --python-version 3.11 --no-header --no-annotate \
		--extra server -c requirements/dev.txt pyproject.toml -o requirements/server.txt
