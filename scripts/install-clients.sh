#!/usr/bin/env bash
# Install the real SDKs and agents that `make test-clients` runs, each into .cache/clients/NAME.
set -euo pipefail
cd "$(dirname "$0")/.."

fetch_python='
import asyncio, sys
from rolloutd.system.conda import fetched
print(asyncio.run(fetched(f"Python-{sys.argv[1]}", f"python {sys.argv[1]}.*", "Try again")))'

grep -v '^#' tests/clients/environments.txt | while read -ra words; do
  venv=.cache/clients/${words[0]}
  echo "== Installing ${words[0]}"
  python=.venv/bin/python packages=("${words[@]:1}")
  if [[ ${words[1]} == 3.* ]]; then
    python=$(.venv/bin/python -c "$fetch_python" "${words[1]}")/bin/python
    packages=("${words[@]:2}")
  fi
  [ -d "$venv" ] || .venv/bin/uv venv -q --python "$python" "$venv"
  .venv/bin/uv pip install -q --compile-bytecode --python "$venv/bin/python" "${packages[@]}"
done
