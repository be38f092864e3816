"""Handing shared GPUs to the trainer and back."""

import pytest

import rolloutd
from tests.support.cluster import rows_of
from tests.support.loop import until

SAVER = {"enable_memory_saver": True}


def loads(simulator):
    return [body["model_path"] for path, body in simulator.state.journal if "from_disk" in path]


def test_the_documented_loop_loads_each_steps_weights_once(cluster):
    buffer = cluster.start(workers=0, strategy="async", inference={"start_released": True})
    cluster.start_inference(simulator := cluster.add_simulator(**SAVER))
    buffer.release_memory()
    assert (simulator.state.released, loads(simulator)) == (
        {"weights", "kv_cache", "cuda_graph"},
        [],
    )
    buffer.start(fresh=True)
    buffer.restore_memory()

    for step in 1, 2:
        cluster.check_tokens(cluster.batch(step))
        for _ in range(2):
            buffer.release_memory()
        assert simulator.state.engine.weights == "garbage"
        buffer.restore_memory(["weights"])
        assert simulator.state.released == {"kv_cache", "cuda_graph"}
        cluster.update(step)
        for _ in range(2):
            buffer.restore_memory()
        assert (simulator.state.released, buffer.status().workers[0].state) == (set(), "ready")

    assert loads(simulator) == list(cluster.weights.values())
    assert simulator.paths.count("/release_memory_occupation") == 3


def test_running_work_is_stored_and_goes_on_under_reloaded_weights(cluster):
    buffer = cluster.start(simulator=SAVER)
    cluster.simulator.faults(hold_next_at=[2] * 4)
    call = cluster.batch_later(1)
    cluster.simulator.until_held(4)

    buffer.release_memory()

    status = buffer.status()
    assert (status.counts["aborted"], status.released) == (2, ["kv_cache", "weights"])
    assert status.waiting_for.startswith("restore_memory")
    with pytest.raises(rolloutd.Conflict, match="restore_memory"):
        buffer.update_weights(model_step=0, path=cluster.model_dir)
    cluster.restart_buffer()
    buffer.restore_memory()
    cluster.check_tokens(call.result())


def test_a_service_that_restarts_in_between_does_not_serve_the_lost_weights(cluster):
    buffer = cluster.start(simulator=SAVER)
    buffer.release_memory()
    cluster.services.pop().stop()
    restoring = cluster.threads.submit(buffer.restore_memory)
    until(lambda: not buffer.status().released)

    cluster.start_inference(cluster.simulator)

    restoring.result()
    assert cluster.simulator.state.released == set()
    assert rows_of(cluster.step(1)) == [0, 1]


def test_a_worker_that_frees_nothing_is_named(cluster):
    buffer = cluster.start()

    with pytest.warns(UserWarning, match="freed nothing"):
        buffer.release_memory()
    with pytest.raises(rolloutd.InvalidRequest, match="kv_cache and weights"):
        buffer.restore_memory(["cache"])


def test_the_transformers_engine_drops_its_model_and_loads_it_again(cluster):
    buffer = cluster.start(workers=0, max_staleness=None)
    cluster.start_inference(engine="transformers")
    cluster.until_ready(1)

    buffer.release_memory()
    assert buffer.status().workers[0].weights_version == "released"
    buffer.restore_memory()

    assert rows_of(cluster.batch(1)) == [0, 1]
