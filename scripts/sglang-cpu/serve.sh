#!/usr/bin/env bash
# Run the SGLang of install.sh on the CPU. It takes the flags of sglang.launch_server, so it can be
# a run's inference.sglang_command. Give --model-path a folder.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$here/../../.cache/sglang-${SGLANG_VERSION:-pinned}

export PYTHONPATH=$here/shims
export SGLANG_USE_CPU_ENGINE=1
export SGLANG_CACHE_DIR=$venv/cache
export TORCHDYNAMO_DISABLE=1  # No compiling at the first seeded request.
export OMP_NUM_THREADS=1      # More threads stall badly when the cores are shared.
unset PYTHONDONTWRITEBYTECODE # Cached bytecode shortens later starts.

# torch's TCP rendezvous listens on every interface, whatever --host says. A file does not.
rm -f "$venv/rendezvous-$$"
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=file://$venv/rendezvous-$$
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}

exec "$venv/bin/python" -m sglang.launch_server \
  --device cpu --dtype float32 \
  --attention-backend torch_native --sampling-backend pytorch --grammar-backend none \
  --lora-backend torch_native --disable-overlap-schedule --sleep-on-idle \
  --context-length 1024 --max-total-tokens 16384 --max-running-requests 64 "$@"
