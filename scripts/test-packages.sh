#!/usr/bin/env bash
# Install rolloutd in each way that a user can, and run `rolloutd train` outside the clone. The wheel
# also does the demo and the README's own run. The install from git takes the last commit.
set -euo pipefail
unset PYTHONPATH
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$root/.venv/bin/python" -m hatchling build --directory "$work/dist" >/dev/null
"${PYTHON:-python3}" -m venv "$work/venv"
"$root/scripts/install-torch.sh" "$work/venv/bin/python"
mkdir "$work/empty" && cd "$work/empty"
cat >run.yaml <<EOF
model: HuggingFaceTB/SmolLM2-135M-Instruct
buffer: {grpc_port: 0, http_port: 0}
tasks: [{dataset: $root/examples/grpo/train.jsonl, group_size: 4, sampling: {max_tokens: 12}}]
train: {out: out, steps: 1, batch_size: 2, save_every: null}
EOF

# Python 3.11's pip refuses a git URL that has no host.
for source in "file://$(echo "$work"/dist/*.whl)" "file://$(echo "$work"/dist/*.tar.gz)" "git+file://localhost$root"; do
  echo "== $source"
  "$work/venv/bin/pip" install -q "rolloutd[cpu] @ $source"
  "$work/venv/bin/rolloutd" train run.yaml
  test -s out/final/model.safetensors
  rm -r out .rolloutd
  if [[ $source == *.whl ]]; then
    "$work/venv/bin/rolloutd" demo --steps 1
    (mkdir "$work/own" && cd "$work/own" && "$work/venv/bin/python" "$root/scripts/readme-run.py")
  fi
  "$work/venv/bin/pip" uninstall -q -y rolloutd
done
