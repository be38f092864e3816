"""Splits an outside producer's groups into requests."""

from collections.abc import Iterable, Iterator

from rolloutd.data import Group, write_group
from rolloutd.v1 import buffer_pb2 as pb

_REQUEST_BYTES = 2 << 20


def put_requests(groups: Iterable[Group], request_id: str) -> Iterator[pb.PutGroupsRequest]:
    """The same groups always give the same requests, so that a repeat adds nothing."""
    request, size, number = pb.PutGroupsRequest(request_id=request_id), 0, 0
    for group in groups:
        write_group(group, request.groups.add())
        size += group.prompt_ids.nbytes + sum(
            2 * r.logprobs.nbytes + len(r.response) + getattr(r.routed_experts, "size", 0)
            for r in group.rollouts
        )
        if size >= _REQUEST_BYTES:
            yield request
            size, number = 0, number + 1
            request = pb.PutGroupsRequest(request_id=f"{request_id}/{number}")
    if request.groups:
        yield request
