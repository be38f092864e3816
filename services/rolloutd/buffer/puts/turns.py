"""Finds the messages of a rollout that came without any, where its text alone would mislead.

The model's turns are read from the tokens. The tokens with mask 0 between two turns become one user
message.
"""

from rolloutd.chat import TurnReader
from rolloutd.core import packing
from rolloutd.core.group import to_json
from rolloutd.core.messages import pack_messages
from rolloutd.core.sequence import by_the_model, own_prompt, wire_sequences
from rolloutd.v1 import rollout_pb2 as pb


def lacks_messages(rollout: pb.Rollout, reader: TurnReader) -> bool:
    """Whether the text alone may hide words that are not the model's, or unmarked reasoning."""
    if rollout.messages_json or not rollout.response:
        return False
    if rollout.sequences:
        return True
    is_cut_off = rollout.finish_reason != pb.FINISH_REASON_STOP
    return is_cut_off or 0 in rollout.response_mask.values or not reader.reasons_in_think_tags


def add_messages(group: pb.Group, reader: TurnReader) -> None:
    """This blocks."""
    for rollout in group.rollouts:
        if lacks_messages(rollout, reader):
            last = wire_sequences(rollout)[-1]  # It has the answer.
            prompt_ids = packing.unpack_ids(own_prompt(last) or group.prompt_ids).tolist()
            ids = packing.unpack_ids(last.response_ids).tolist()
            mask = packing.unpack_runs(last.response_mask)
            own = by_the_model(mask, packing.unpack_runs(last.response_model_steps))
            messages = reader.read_response(ids, own.tolist(), prompt_ids)
            rollout.messages_json = to_json(pack_messages(messages, rollout.response))
