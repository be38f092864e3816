# Puzzles without end, from reasoning-gym:
#   pip install -r examples/reasoning_gym/requirements.txt
#   rolloutd up examples/reasoning_gym/run.yaml
run: reasoning-gym
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - name: puzzles
    dataset:
      generator: &puzzles {name: "puzzles:row", options: {kinds: [chain_sum, leg_counting, gcd]}}
    group_size: 8
    pilot_size: 4
    sampling: {max_tokens: 128}
    judge: puzzles:score
    filter: mixed_rewards
eval_tasks:
  - name: held-out
    dataset: {generator: *puzzles, seed: 2, rows: 64}
    group_size: 1
    sampling: {max_tokens: 128}
