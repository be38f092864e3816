# GSPO with LoRA for a shell agent, for one node of 8 GPUs with 80 GB. It has not yet been run on GPUs.
# TASKS is a folder of Harbor tasks, like ../harbor_tasks/tasks but with thousands of them.
#   TASKS=/folder/of/tasks rolloutd train examples/recipes/shell.yaml
run: shell
model: Qwen/Qwen3-8B
inference: {lora: true}
production: {strategy: continuous, max_staleness: 4}
tasks:
  - name: terminal
    dataset: ${TASKS:-../harbor_tasks/tasks}
    group_size: 8
    sampling: {max_tokens: 24576}
train:
  out: runs/shell
  steps: 200
  batch_size: 32
  mini_batches: 2
  loss: gspo
  lora: {rank: 32, alpha: 32}
  learning_rate: 1e-5
  ranks: 4 # The engines have the other 4 GPUs.
  micro_batch_tokens: 32768
  log: [tensorboard]
