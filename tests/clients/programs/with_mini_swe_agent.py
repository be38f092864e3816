"""mini-swe-agent, with its default prompts, in the rollout's folder: PROMPT"""

import json
import os
import sys
from pathlib import Path

import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

model = LitellmModel(
    model_name="openai/policy",
    model_kwargs={"api_base": os.environ["OPENAI_BASE_URL"]},
    cost_tracking="ignore_errors",
)
settings = yaml.safe_load((package_dir / "config" / "default.yaml").read_text())["agent"]
result = DefaultAgent(model, LocalEnvironment(), **settings).run(sys.argv[1])
Path(os.environ["ROLLOUT_RESULT"]).write_text(json.dumps({"answer": result["submission"].strip()}))
