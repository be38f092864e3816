"""Runs inside each of the server's workers, and takes weights from the trainer's process group.

vLLM's own NCCL back end has another handshake, and it has none for gloo. With this one, a trainer
broadcasts to every kind of engine alike.
"""

import os
from dataclasses import dataclass

import torch
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from rolloutd.system.process_group import ProcessGroup


@dataclass
class _Place(base.WeightTransferInitInfo):
    host: str
    port: int
    name: str
    backend: str
    first_rank: int
    world_size: int


@dataclass
class _Bucket(base.WeightTransferUpdateInfo):
    tensors: list[tuple[str, str, list[int]]]  # Each one's name, dtype and shape.


class _Receiver(base.WeightTransferEngine):
    init_info_cls, update_info_cls = _Place, _Bucket
    _group: ProcessGroup | None = None

    def init_transfer_engine(self, place: _Place) -> None:
        if self._group and self._group.name == place.name:
            return
        self.shutdown()
        if os.environ.get("GLOO_SOCKET_IFNAME") == "lo":  # That is for the server's own groups.
            del os.environ["GLOO_SOCKET_IFNAME"]
        layout = self.parallel_config
        rank = place.first_rank + layout.data_parallel_index * layout.world_size + layout.rank
        self._group = ProcessGroup.join(
            place.host, place.port, place.name, place.backend, rank, place.world_size
        )
        self._arrives_on = "cpu" if place.backend == "gloo" else self.device

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, bucket: _Bucket) -> None:
        assert self._group
        self.model.load_weights(self._group.receive(bucket.tensors, self._arrives_on).items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        if self.device.type != "cpu":  # A trainer on the same GPUs needs the buckets' memory.
            torch.accelerator.empty_cache()

    def shutdown(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()


WeightTransferEngineFactory.register_engine("rolloutd", _Receiver)


class Extension:
    """As the server's `--worker-extension-cls`, it makes each worker import this module."""
