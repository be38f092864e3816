# verifiers needs an environment of its own, since it and SGLang pin different releases of openai:
#   python -m venv verifiers && verifiers/bin/pip install -r examples/verifiers_env/requirements.txt
#   AGENT_PYTHON=$PWD/verifiers/bin/python rolloutd up examples/verifiers_env/run.yaml
run: verifiers
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - dataset: tasks.jsonl   # A row only names a task. Its prompt and reward come from verifiers.
    group_size: 4
    sampling: {max_tokens: 64}
    agent:
      name: program
      options:
        command: ["${AGENT_PYTHON:-python}", "{config_dir}/episode.py", plurals, "{prompt}"]
    judge: agent
