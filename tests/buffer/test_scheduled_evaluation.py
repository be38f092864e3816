"""Evaluations that run by themselves, and the results that the run keeps."""

import pytest

import rolloutd
from tests.support.cluster import questions, task
from tests.support.loop import until

ROWS = [row | {"data_source": "ab"[n % 2]} for n, row in enumerate(questions(2))]
JUDGE = {"name": "plugins:wins_by_row", "scope": "group"}


def held_out(name="held-out", **settings):
    return task(name, rows=ROWS, judge=JUDGE, **settings)


def steps(buffer, name=None):
    return [evaluation.model_step for evaluation in buffer.evaluations(name)]


@pytest.mark.parametrize("strategy", ["sync", "continuous"])
def test_every_due_step_is_evaluated_however_quickly_the_trainer_goes_on(cluster, caplog, strategy):
    caplog.set_level("INFO")
    scheduled = [held_out(every_model_steps=2), held_out("rare", every_model_steps=3)]
    buffer = cluster.start(eval_tasks=[*scheduled, held_out("called")], strategy=strategy)

    for step in range(1, 6):
        cluster.step(step)
    buffer.evaluate("called", pass_reward=0)

    assert [steps(buffer, n) for n in ("held-out", "rare", "called")] == [[0, 2, 4], [0, 3], [5]]
    last = buffer.evaluations("held-out")[-1]
    assert (last.metrics.accuracy, last.by_source["b"].accuracy, last.pass_reward) == (0.25, 0.5, 1)
    assert "evaluation of held-out at model step 4: groups=2" in caplog.text
    metrics = cluster.metrics()
    assert metrics["rolloutd_eval_accuracy", "held-out"] == 0.25
    assert metrics["rolloutd_eval_accuracy", "called"] == 1
    assert metrics["rolloutd_eval_source_accuracy", "b", "held-out"] == 0.5
    assert metrics["rolloutd_eval_pass_at_k", "2", "held-out"] == 0.5
    assert metrics["rolloutd_eval_model_step", "rare"] == 3
    listed = cluster.api("GET", "evaluations")["evaluations"]
    assert [evaluation["model_step"] for evaluation in listed] == [0, 0, 2, 3, 4, 5]
    with pytest.raises(rolloutd.NotFound, match="did you mean 'rare'"):
        buffer.evaluations("rar")


def test_results_outlast_a_restart_and_go_back_with_the_run(cluster):
    buffer = cluster.start(eval_tasks=[held_out()], history_steps=3)
    for step in range(1, 5):
        cluster.step(step)
        buffer.evaluate()
    kept = buffer.evaluations()
    buffer.save("four")

    cluster.restart_buffer()
    assert (buffer.evaluations(), steps(buffer)) == (kept, [2, 3, 4])
    buffer.start(3, cluster.weights[3])
    assert steps(buffer) == [2, 3]
    buffer.start(3, cluster.checkpoint("other"))
    assert steps(buffer) == [2]
    buffer.resume("four", replace=True)
    cluster.restart_buffer()
    assert buffer.evaluations() == kept
    buffer.start(fresh=True)
    assert steps(buffer) == []


def test_on_shared_gpus_it_waits_for_the_memory_and_a_batch_waits_for_it(cluster):
    buffer = cluster.start(
        task(rows=questions(20)[10:]),
        eval_tasks=[held_out(every_model_steps=1)],
        simulator={"enable_memory_saver": True},
    )
    cluster.batch(1)
    buffer.release_memory()
    buffer.restore_memory(parts=["weights"])
    cluster.update(1)
    cluster.simulator.faults(hold_all_at=0)
    buffer.restore_memory()
    call = cluster.batch_later(2)
    cluster.simulator.until_held(8)

    cluster.simulator.release(12, 13)
    until(lambda: buffer.status().waiting_for == "the evaluation of held-out to end")
    assert (call.done(), steps(buffer)) == (False, [0])
    cluster.simulator.faults()
    call.result()

    assert steps(buffer) == [0, 1]


def test_one_that_fails_is_logged_and_training_goes_on(cluster, caplog):
    buffer = cluster.start(eval_tasks=[held_out(every_model_steps=5)])
    content = (path := cluster.folder / "held-out.jsonl").read_text()
    path.write_text(content * 2)

    cluster.batch(1)
    assert "cannot evaluate held-out at model step 0: the dataset" in caplog.text
    path.write_text(content)
    cluster.update(1)
    cluster.batch(2)

    assert steps(buffer) == [1]
