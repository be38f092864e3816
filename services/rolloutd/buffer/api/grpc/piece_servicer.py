"""The gRPC service for tokens. It needs no lease on the run, so a standby offers it too."""

from rolloutd.buffer.replica import Replica
from rolloutd.errors import InvalidRequest, Unavailable
from rolloutd.v1 import worker_pb2 as pb


class PieceServicer:
    def __init__(self, run: str, replica: Replica) -> None:
        self._run, self._pieces = run, replica.pieces

    async def WritePieces(self, request: pb.WritePiecesRequest) -> pb.WritePiecesResponse:
        self._check(request.run)
        if any(not 0 < len(group.names) == len(group.data) for group in request.groups):
            raise InvalidRequest("each group needs pieces, and a name for each")
        by_key: dict[str, dict[str, bytes]] = {}
        for group in request.groups:
            by_key.setdefault(group.key, {}).update(zip(group.names, group.data, strict=True))
        await self._pieces.write(by_key)
        return pb.WritePiecesResponse()

    async def ReadPieces(self, request: pb.ReadPiecesRequest) -> pb.ReadPiecesResponse:
        self._check(request.run)
        found = await self._pieces.get((g.key, g.names) for g in request.groups if g.names)
        return pb.ReadPiecesResponse(data=[data or b"" for own in found for data in own])

    def _check(self, run: str) -> None:
        if run != self._run:  # The caller goes on to its next address.
            raise Unavailable(f"this buffer serves the run '{self._run}', not '{run:.100}'")
