#!/usr/bin/env bash
# Regenerate the gRPC stubs. With --check, fail if the committed ones differ instead.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH

out=services
if [ "${1:-}" = --check ]; then
  out=$(mktemp -d)
  trap 'rm -rf "$out"' EXIT
fi

python -m grpc_tools.protoc -I proto proto/rolloutd/v1/*.proto --python_out="$out" --mypy_out="quiet:$out"
python -m grpc_tools.protoc -I proto proto/rolloutd/v1/{buffer,worker}.proto \
  --grpc_python_out="$out" --mypy_grpc_out="quiet:$out"

if ! diff -r -x __init__.py -x __pycache__ "$out/rolloutd/v1" services/rolloutd/v1; then
  echo "The stubs are out of date: run make proto" >&2
  exit 1
fi
