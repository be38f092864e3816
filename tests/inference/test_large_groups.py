"""Groups of many megabytes, as routed experts make them, travel in small messages."""

import numpy as np
import pytest

from rolloutd.buffer.api.grpc.piece_servicer import PieceServicer
from rolloutd.buffer.operations.service_stream import ServiceStream
from rolloutd.core import limits, payloads
from rolloutd.inference import piece_client
from tests.support.cluster import rollouts_of, task
from tests.support.loop import until

TOKENS = 1_500
LARGE = task(rows=2, group_size=4, sampling={"max_tokens": TOKENS}, return_routed_experts=True)
MIXTURE = {"median_tokens": 10**6, "expert_layers": 60, "speedup": 100}


@pytest.fixture
def sizes(monkeypatch):
    """The bytes in each message: those that the scheduler gets and sends, and those of writes."""
    sizes = {"scheduler": [], "written": []}
    receive, responses = ServiceStream.receive, ServiceStream.responses
    write = PieceServicer.WritePieces

    def receiving(stream, message):
        sizes["scheduler"].append(message.ByteSize())
        receive(stream, message)

    async def responding(stream):
        async for message in responses(stream):
            sizes["scheduler"].append(message.ByteSize())
            yield message

    async def writing(servicer, request):
        sizes["written"].append(request.ByteSize())
        return await write(servicer, request)

    monkeypatch.setattr(ServiceStream, "receive", receiving)
    monkeypatch.setattr(ServiceStream, "responses", responding)
    monkeypatch.setattr(PieceServicer, "WritePieces", writing)
    return sizes


def test_a_large_group_is_reported_and_continued_in_pieces(cluster, sizes, monkeypatch):
    monkeypatch.setattr(payloads, "PIECE_BYTES", piece := 50_000)
    monkeypatch.setattr(piece_client, "CALL_BYTES", piece)
    cluster.start(LARGE, simulator=MIXTURE)
    cluster.simulator.faults(hold_all_at=TOKENS - 10)
    call = cluster.batch_later(1, size=1)
    cluster.simulator.until_held(4)

    cluster.services.pop().stop()
    cluster.start_inference(other := cluster.add_simulator(**MIXTURE))
    batch = call.result()

    assert other.state.engine.generated_tokens == 4 * 10
    assert sum(sizes["written"]) > 10 * piece
    assert max(sizes["written"]) < 2 * piece + 5_000
    assert max(sizes["scheduler"]) < 5_000
    cluster.check_tokens(batch)
    cluster.client.start(fresh=True)
    for broken, whole in zip(rollouts_of(batch), rollouts_of(cluster.batch(1, 1)), strict=True):
        assert broken.routed_experts.shape[:2] == (len(batch.groups[0].prompt_ids) + TOKENS - 1, 60)
        assert np.array_equal(broken.routed_experts, whole.routed_experts)


def test_a_group_past_the_limit_fails_and_says_why(cluster, monkeypatch):
    monkeypatch.setattr(limits, "GROUP_BYTES", 100_000)
    cluster.start(LARGE, simulator=MIXTURE)

    cluster.batch_later(1, size=1)

    failed = until(lambda: cluster.client.query({"status": "failed"}).groups)
    assert "over the limit" in failed[0].error
