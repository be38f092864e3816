run: gsm8k
model: Qwen/Qwen3-4B
state_dir: /state
redis_url: ${ROLLOUTD_REDIS_URL} # Required: a Redis inside a pod would be lost with the pod.
checkpoints: {dir: /shared/checkpoints} # Every buffer must see them.
history: {dir: /shared/history} # Likewise. An s3:// URL does too.
buffer: {host: 0.0.0.0}
inference:
  engine: sglang
  buffer_address: rolloutd-buffer:50051
  host: 0.0.0.0
  http_port: 8001
production: {strategy: continuous, max_staleness: 3, max_buffered_batches: 2}
tasks:
  - name: gsm8k
    dataset: /shared/train.jsonl
