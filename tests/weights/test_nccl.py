"""What the trainer asks of torch for a broadcast over NCCL. No GPU is here, so nothing is sent."""

import os
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rolloutd.system import process_group


@pytest.fixture
def make_group(monkeypatch):
    """Gives the back end and the variables that torch would make the group with."""

    class Made(Exception):
        pass

    def helper(size, rank, ranks, backend, store, **options):
        raise Made(backend, dict(os.environ))

    def make():
        with pytest.raises(Made) as made:
            process_group._on_devices(dist.HashStore(), "g", 0, 2, timedelta(seconds=1), "nccl")
        return made.value.args

    monkeypatch.setattr(c10d, "_new_process_group_helper", helper)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "NCCL" not in k})
    return make


def test_the_group_uses_the_old_back_end_where_torch_has_two(make_group, monkeypatch):
    assert make_group()[0] == "nccl"

    monkeypatch.setattr(dist.Backend, "backend_list", [*dist.Backend.backend_list, "nccl-legacy"])

    assert make_group()[0] == "nccl-legacy"


def test_only_this_group_raises_on_a_timeout_in_place_of_ending_the_process(make_group):
    assert make_group()[1]["TORCH_NCCL_BLOCKING_WAIT"] == "1"
    assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ


def test_cumem_is_set_as_sglang_has_it_unless_the_user_chose(make_group):
    assert make_group()[1]["NCCL_CUMEM_ENABLE"] == "0"

    os.environ["NCCL_CUMEM_ENABLE"] = "1"

    assert make_group()[1]["NCCL_CUMEM_ENABLE"] == "1"


def test_a_trainer_that_has_already_used_nccl_is_warned(make_group, monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)

    with pytest.warns(UserWarning, match="NCCL_CUMEM_ENABLE=0"):
        make_group()

    assert "NCCL_CUMEM_ENABLE" not in os.environ
