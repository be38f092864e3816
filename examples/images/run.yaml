# python examples/images/draw.py
# rolloutd up examples/images/run.yaml
# torchrun --nproc-per-node 1 examples/grpo/train.py --out runs/dots --model examples/images/made/model --images --eval-every 4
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
