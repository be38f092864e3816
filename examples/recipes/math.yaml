# DAPO on math, for one node of 8 GPUs with 80 GB. It has not yet been run on GPUs.
#   DATA=/folder/of/the/files rolloutd train examples/recipes/math.yaml
run: math
model: Qwen/Qwen3-4B-Base
production: {strategy: async, max_staleness: 2} # The trainer and the engines take turns on all GPUs.
tasks:
  - name: math
    dataset:
      path: ${DATA:-.}/train.parquet
      system_prompt: &rules Reason step by step, and put the final answer in \boxed{}.
    group_size: 16
    sampling: {max_tokens: 8192}
    judge: math
    filter: mixed_rewards
eval_tasks:
  - name: held-out
    dataset: {path: "${DATA:-.}/held_out.parquet", system_prompt: *rules}
    group_size: 8
    sampling: {max_tokens: 8192}
    every_model_steps: 20
train:
  out: runs/math
  steps: 400
  batch_size: 128
  mini_batches: 4
  loss: dapo
  learning_rate: 1e-6
  warmup_steps: 10
  micro_batch_tokens: 16384
  weights_dir: /dev/shm/rolloutd
  log: [tensorboard]
