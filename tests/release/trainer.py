"""A trainer that knows nothing of rolloutd but a release's protos: trainer.py ADDRESS MODEL OUT

It runs with the stubs' folder first on its path. For each step it prints the batch's size, and how
far the delivered logprobs are from those of its own model.
"""

import json
import sys

import grpc
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1.buffer_pb2_grpc import BufferServiceStub


def logprobs_of(model, prompt, response):
    logits = model(torch.tensor([[*prompt, *response]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


def train_step(model, optimizer, groups):
    errors, steps = [], set()
    for group in groups:
        prompt = np.frombuffer(group.prompt_ids, "<i4").tolist()
        baseline = np.mean([rollout.reward for rollout in group.rollouts])
        for rollout in group.rollouts:
            own = logprobs_of(model, prompt, np.frombuffer(rollout.response_ids, "<i4").tolist())
            errors.append(abs(own.detach().numpy() - np.frombuffer(rollout.logprobs, "<f4")).max())
            steps.update(rollout.response_model_steps.values)
            (-(rollout.reward - baseline) * own.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"error": float(max(errors)), "model_steps": sorted(steps)}


def main(address, model_dir, out):
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        buffer = BufferServiceStub(channel)
        buffer.Start(pb.StartRequest(fresh=True), timeout=60)
        for step in 1, 2, 3:
            request = pb.ProduceBatchRequest(batch_size=2, train_step=step)
            messages = list(buffer.ProduceBatch(request, timeout=60))
            groups = [group for message in messages for group in message.groups.groups]
            seen = train_step(model, optimizer, groups)
            model.save_pretrained(path := f"{out}/{step}")
            buffer.UpdateWeights(pb.UpdateWeightsRequest(model_step=step, path=path), timeout=60)
            print(json.dumps(seen | {"samples": messages[-1].summary.stats.produced_samples}))


if __name__ == "__main__":
    main(*sys.argv[1:])
