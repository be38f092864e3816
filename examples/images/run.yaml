# python examples/images/draw.py
# rolloutd train examples/images/run.yaml
run: dots
model: ./made/model
tasks:
  - name: dots
    dataset: made/train.jsonl
    group_size: 4
    sampling: {max_tokens: 12}
eval_tasks:
  - name: held-out
    dataset: made/held_out.jsonl
    group_size: 2
    sampling: {max_tokens: 12}
    every_model_steps: 4
train: {out: runs/dots, steps: 8, batch_size: 6, learning_rate: 1e-5, micro_batch_tokens: 2048}
