"""The two gRPC services. They only translate: the work is done elsewhere."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc

from rolloutd.buffer.api.batch_stream import batch_stream
from rolloutd.buffer.fleet import Outbox
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.status import describe_run
from rolloutd.errors import ERROR_TRAILER, Error, InvalidRequest, Unavailable
from rolloutd.tasks import run_together
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import buffer_pb2_grpc, worker_pb2, worker_pb2_grpc

Context = grpc.aio.ServicerContext[Any, Any]

_MAX_DETAILS = 2_000  # Details travel escaped in a header, and clients limit headers to 8 KiB.


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Error as error:
        details = str(error).encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore")
        await context.abort(error.code, details, ((ERROR_TRAILER, type(error).__name__),))


class BufferServicer(buffer_pb2_grpc.BufferServiceServicer):
    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership

    async def ProduceBatch(
        self, request: pb.ProduceBatchRequest, context: Context
    ) -> AsyncIterator[pb.ProduceBatchResponse]:
        async with (
            _errors_as_status(context),
            aclosing(batch_stream(self._leadership.term.scheduler, request)) as messages,
        ):
            async for message in messages:
                yield message

    async def Start(self, request: pb.StartRequest, context: Context) -> pb.StartResponse:
        async with _errors_as_status(context):
            control = self._leadership.term.control
            result = await control.start(request.model_step, request.path, request.fresh)
        return pb.StartResponse(weights=result)

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, context: Context
    ) -> pb.UpdateWeightsResponse:
        async with _errors_as_status(context):
            control = self._leadership.term.control
            result = await control.update_weights(request.model_step, request.path)
        return pb.UpdateWeightsResponse(weights=result)

    async def PauseProduce(
        self, request: pb.PauseProduceRequest, context: Context
    ) -> pb.PauseProduceResponse:
        async with _errors_as_status(context):
            await self._leadership.term.control.pause()
        return pb.PauseProduceResponse()

    async def ContinueProduce(
        self, request: pb.ContinueProduceRequest, context: Context
    ) -> pb.ContinueProduceResponse:
        model_step = request.model_step if request.HasField("model_step") else None
        async with _errors_as_status(context):
            await self._leadership.term.control.resume(model_step)
        return pb.ContinueProduceResponse()

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        async with _errors_as_status(context):
            return describe_run(self._leadership.term.scheduler)


class WorkerServicer(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership

    async def Work(  # type: ignore[override]
        self, requests: AsyncIterator[worker_pb2.WorkRequest], context: Context
    ) -> None:
        async with _errors_as_status(context):
            first = await anext(requests, worker_pb2.WorkRequest())
            scheduler = self._leadership.term.scheduler
            run, service_id = scheduler.ledger.config.run, first.hello.service_id
            if first.hello.run != run:
                raise InvalidRequest(f"the buffer serves the run '{run}', not '{first.hello.run}'")
            outbox = Outbox()

            def hand_over(message: worker_pb2.WorkRequest | None) -> None:
                scheduler.wake()
                scheduler.fleet.receive(service_id, outbox, message)

            async def read() -> None:
                async for message in requests:
                    hand_over(message)

            async def write() -> None:
                while message := await outbox.get():
                    await context.write(message)
                raise Unavailable("the buffer ended this stream")

            hand_over(first)
            try:
                await run_together(read(), write())
            finally:
                scheduler.fleet.receive(service_id, outbox, None)
