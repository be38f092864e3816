#!/usr/bin/env bash
# Install the real SDKs and agents that `make test-clients` runs, each into .cache/clients/NAME.
set -euo pipefail
cd "$(dirname "$0")/.."

grep -v '^#' tests/clients/environments.txt | while read -ra words; do
  venv=.cache/clients/${words[0]}
  echo "== Installing ${words[0]}"
  [ -d "$venv" ] || .venv/bin/uv venv -q --python .venv/bin/python "$venv"
  .venv/bin/uv pip install -q --compile-bytecode --python "$venv/bin/python" "${words[@]:1}"
done
