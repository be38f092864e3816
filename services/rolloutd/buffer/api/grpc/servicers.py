"""The two gRPC services. They only translate: the work is done elsewhere."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from rolloutd.buffer.api.grpc.batch_stream import batch_stream, part_stream
from rolloutd.buffer.api.grpc.group_stream import Streamed
from rolloutd.buffer.api.grpc.handlers import seconds_left
from rolloutd.buffer.api.grpc.query_stream import history_stream, query_stream, search_stream
from rolloutd.buffer.leadership import Leadership
from rolloutd.buffer.query.past import Past
from rolloutd.buffer.replica import Replica
from rolloutd.buffer.run import Run
from rolloutd.config.steering import read_patch
from rolloutd.core.delta_paths import is_delta
from rolloutd.system.aio import run_together
from rolloutd.v1 import buffer_pb2 as pb
from rolloutd.v1 import worker_pb2


class BufferServicer:
    def __init__(self, leadership: Leadership, replica: Replica, past: Past) -> None:
        self._past = past
        self._leadership, self._replica = leadership, replica

    @property
    def _run(self) -> Run:
        return self._leadership.current_run

    def ProduceBatch(self, request: pb.ProduceBatchRequest) -> AsyncGenerator[Streamed]:
        return batch_stream(self._run, request)

    def ReadBatch(self, request: pb.ReadBatchRequest) -> AsyncGenerator[Streamed]:
        return part_stream(self._replica, request)

    def Evaluate(self, request: pb.EvaluateRequest) -> AsyncGenerator[Streamed]:
        pass_reward = request.pass_reward if request.HasField("pass_reward") else None
        return self._run.evaluator.evaluate(request.task_name, pass_reward)

    async def Start(self, request: pb.StartRequest) -> pb.StartResponse:
        return await self._run.control.start(request.model_step, request.path, request.fresh)

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest) -> pb.UpdateWeightsResponse:
        result = await self._run.control.update_weights(
            request.model_step,
            request.path,
            request.check_logprobs,
            request.request_id,
            request.replace,
        )
        needed = await self._run.checkpoints.needed_weights() if is_delta(request.path) else ()
        return pb.UpdateWeightsResponse(weights=result, needed_paths=needed)

    async def BroadcastWeights(
        self, request: pb.BroadcastWeightsRequest
    ) -> AsyncGenerator[Streamed]:
        ordered: asyncio.Future[pb.Address] = asyncio.Future()
        control = self._run.control
        update = asyncio.create_task(control.broadcast_weights(request, ordered.set_result))
        try:
            either: list[asyncio.Future[Any]] = [ordered, update]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if ordered.done():
                yield pb.BroadcastWeightsResponse(address=ordered.result())
            yield pb.BroadcastWeightsResponse(weights=await update)
        finally:
            update.cancel()

    async def GetWeightsCheck(
        self, request: pb.GetWeightsCheckRequest
    ) -> pb.GetWeightsCheckResponse:
        ids = self._run.weights_check_ids(update_follows=request.update_follows)
        return pb.GetWeightsCheckResponse(ids=ids)

    async def ReleaseMemory(self, _: pb.ReleaseMemoryRequest) -> pb.ReleaseMemoryResponse:
        return pb.ReleaseMemoryResponse(
            ineffective_workers=await self._run.control.release_memory()
        )

    async def RestoreMemory(self, request: pb.RestoreMemoryRequest) -> pb.RestoreMemoryResponse:
        await self._run.control.restore_memory(list(request.parts))
        return pb.RestoreMemoryResponse()

    async def PauseProduce(self, _: pb.PauseProduceRequest) -> pb.PauseProduceResponse:
        await self._run.control.pause()
        return pb.PauseProduceResponse()

    async def ContinueProduce(
        self, request: pb.ContinueProduceRequest
    ) -> pb.ContinueProduceResponse:
        model_step = request.model_step if request.HasField("model_step") else None
        await self._run.control.continue_(model_step)
        return pb.ContinueProduceResponse()

    async def AcceptChanges(self, _: pb.AcceptChangesRequest) -> pb.AcceptChangesResponse:
        await self._run.control.accept_changes()
        return pb.AcceptChangesResponse()

    async def Steer(self, request: pb.SteerRequest) -> pb.SteerResponse:
        await self._run.control.steer(read_patch(request.patch_json))
        return pb.SteerResponse()

    async def Reload(self, _: pb.ReloadRequest) -> pb.ReloadResponse:
        return pb.ReloadResponse(changed=await self._run.reloader.reload())

    async def SaveCheckpoint(self, request: pb.SaveCheckpointRequest) -> pb.SaveCheckpointResponse:
        train_step = request.train_step if request.HasField("train_step") else None
        saved = await self._run.checkpoints.save(
            request.name, train_step, request.owner, list(request.needed)
        )
        return pb.SaveCheckpointResponse(checkpoint=saved)

    async def ResumeCheckpoint(
        self, request: pb.ResumeCheckpointRequest
    ) -> pb.ResumeCheckpointResponse:
        resumed = await self._run.checkpoints.resume(
            request.name,
            replace=request.replace,
            weights_path=request.weights_path,
            request_id=request.request_id,
            weights_version=request.weights_version,
        )
        return pb.ResumeCheckpointResponse(checkpoint=resumed)

    async def PutGroups(self, request: pb.PutGroupsRequest) -> pb.PutGroupsResponse:
        # The wait for room ends a little before the call's deadline, so the caller learns why.
        wait_s = max(0.9 * seconds_left.get(), seconds_left.get() - 1)
        return await self._run.puts.put(request, wait_s)

    async def StageGroups(self, request: pb.StageGroupsRequest) -> pb.StageGroupsResponse:
        return await self._replica.stage(request)

    def QueryGroups(self, request: pb.QueryGroupsRequest) -> AsyncGenerator[Streamed]:
        run = self._run  # A standby refuses, since the history may lie on the leader's disk.
        if request.history or request.branch:
            return history_stream(self._past, request)
        return query_stream(run, self._past, request)

    def Search(self, request: pb.SearchRequest) -> AsyncGenerator[Streamed]:
        _ = self._run
        return search_stream(self._past, request)

    async def ListPrompts(self, request: pb.ListPromptsRequest) -> pb.ListPromptsResponse:
        page = (request.limit, request.offset)
        return await self._run.prompts.find(request.task_name, request.order, *page)

    async def AddPrompts(self, request: pb.AddPromptsRequest) -> pb.AddPromptsResponse:
        rows = list(request.rows_json)
        return await self._run.prompts.add(request.task_name, rows, request.request_id)

    async def RetirePrompts(self, request: pb.RetirePromptsRequest) -> pb.RetirePromptsResponse:
        rows = list(request.rows)
        retired = request.retired or not request.HasField("retired")
        await self._run.prompts.retire(request.task_name, rows, retired=retired)
        return pb.RetirePromptsResponse()

    async def ListEvaluations(self, request: pb.ListEvaluationsRequest) -> AsyncGenerator[Streamed]:
        for evaluation in self._run.evaluations(request.task_name):
            yield pb.ListEvaluationsResponse(evaluation=evaluation)

    async def GetStatus(self, _: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return self._run.status()


class WorkerServicer:
    def __init__(self, leadership: Leadership) -> None:
        self._leadership = leadership

    async def Work(
        self,
        requests: AsyncIterator[worker_pb2.WorkRequest],
        send: Callable[[worker_pb2.WorkResponse], Awaitable[None]],
        peer_host: str,
    ) -> None:
        first = await anext(requests, worker_pb2.WorkRequest())
        stream = self._leadership.current_run.connect(first)

        async def read() -> None:
            async for message in requests:
                for worker in message.workers:
                    worker.status.host = worker.status.host or peer_host
                stream.receive(message)

        async def write() -> None:
            async with aclosing(stream.responses()) as responses:
                async for response in responses:
                    await send(response)

        try:
            await run_together(read(), write())
        finally:
            stream.close()
