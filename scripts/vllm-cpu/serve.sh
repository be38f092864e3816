#!/usr/bin/env bash
# Run the vLLM of install.sh on the CPU. It takes the arguments of `vllm serve`, so it can be a run's
# inference.vllm_command. The model must be a folder.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=$here/../../.cache/vllm-pinned

export PYTHONPATH=$here/shims${PYTHONPATH:+:$PYTHONPATH}
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
export VLLM_CACHE_ROOT=$venv/cache VLLM_CONFIG_ROOT=$venv/config
export VLLM_ENABLE_V1_MULTIPROCESSING=0 # The model runs in the engine's process, not in a third.
export TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1 VLLM_CPU_OMP_THREADS_BIND=nobind
unset PYTHONDONTWRITEBYTECODE # Cached bytecode shortens later starts.
unset VLLM_TARGET_DEVICE      # "cpu" would select the built-in platform over the one in shims/.

exec "$venv/bin/python" -m vllm.entrypoints.cli.main serve "$1" \
  --host 127.0.0.1 --dtype float32 --enforce-eager -cc '{"custom_ops":["none"]}' \
  --max-model-len 1024 --max-num-seqs 64 --block-size 32 --kv-cache-memory-bytes 768M "${@:2}"
