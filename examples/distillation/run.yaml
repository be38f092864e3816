# The 135M model samples, and the 360M model scores each of its tokens. There is no reward.
#   python -m sglang.launch_server --model-path HuggingFaceTB/SmolLM2-360M-Instruct --port 30000
#   rolloutd train examples/distillation/run.yaml
# With no GPU, `make sglang` installs scripts/sglang-cpu/serve.sh, which takes the first line's flags.
run: distillation
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - dataset: {path: ../grpo/train.jsonl, system_prompt: Answer briefly.}
    group_size: 4
    sampling: {max_tokens: 24}
    judge: none
    teacher: {urls: ["${TEACHER_URL:-http://127.0.0.1:30000}"]}
train: {out: runs/distilled, steps: 24, batch_size: 6, advantages: reverse_kl, learning_rate: 3e-5}
