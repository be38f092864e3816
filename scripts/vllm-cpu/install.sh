#!/usr/bin/env bash
# Install an unmodified vLLM for an x86-64 CPU into .cache/, for tests. Needs Python 3.11.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$here/../../.cache/vllm-pinned

if ! cmp -s "$here/requirements.txt" "$venv/installed"; then
  "${PYTHON:-python3}" -m venv "$venv"
  # torch goes first, with what its build needs, so that the list's own versions win.
  TORCH_CPU=1 "$here/../install-torch.sh" "$venv/bin/python" --no-compile
  echo "== Installing vLLM for the CPU"
  "$venv/bin/python" -m pip install --no-compile --no-deps -r "$here/requirements.txt"
  # CUDA's build of torch brings Triton, which vLLM would then try to use.
  "$venv/bin/python" -m pip uninstall -q -y triton 2>/dev/null
  cp "$here/requirements.txt" "$venv/installed"
fi
