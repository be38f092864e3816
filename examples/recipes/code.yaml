# CISPO on code with tests, for one node of 8 GPUs with 80 GB. It has not yet been run on GPUs.
#   DATA=/folder/of/the/files rolloutd train examples/recipes/code.yaml
run: code
model: Qwen/Qwen3-4B
production: {strategy: continuous, max_staleness: 4}
tasks:
  - name: code
    dataset: ${DATA:-.}/train.parquet
    group_size: 8
    sampling: {max_tokens: 16384}
    judge: {name: code, concurrency: 32}
    filter: mixed_rewards
eval_tasks:
  - name: held-out
    dataset: ${DATA:-.}/held_out.parquet
    group_size: 4
    sampling: {max_tokens: 16384}
    every_model_steps: 25
train:
  out: runs/code
  steps: 300
  batch_size: 64
  mini_batches: 2
  loss: cispo
  learning_rate: 1e-6
  warmup_steps: 10
  ranks: 3 # The engines have the other 5 GPUs.
  micro_batch_tokens: 20480
  weights_dir: /dev/shm/rolloutd
  log: [tensorboard]
