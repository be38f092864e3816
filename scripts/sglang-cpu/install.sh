#!/usr/bin/env bash
# Install an unmodified SGLang for an x86-64 CPU into .cache/, for tests. Needs Python 3.11 and
# glibc 2.34 or newer. SGLANG_VERSION picks another release than the pinned one.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$here/../../.cache/sglang-${SGLANG_VERSION:-pinned}

if ! cmp -s "$here/requirements.txt" "$venv/installed"; then
  "${PYTHON:-python3}" -m venv "$venv"
  # torch goes first, with what its build needs, so that the list's own versions win.
  TORCH_CPU=1 "$here/../install-torch.sh" "$venv/bin/python" --no-compile
  echo "== Installing SGLang for the CPU"
  pip=("$venv/bin/python" -m pip install --no-compile --no-deps)
  "${pip[@]}" -r "$here/requirements.txt"
  if [ -n "${SGLANG_VERSION:-}" ]; then
    "${pip[@]}" "sglang==$SGLANG_VERSION"
    "$venv/bin/python" -m pip install -q ipython orjson # 0.5 imports these too.
  fi
  cp "$here/requirements.txt" "$venv/installed"
fi
