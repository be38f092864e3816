"""`inference.lora`: real adapters on the transformers engine, and a run's faults on simulators."""

import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import rolloutd
from rolloutd.client.weights.folders import write_folder
from rolloutd.client.weights.models import ModelWeights
from rolloutd.config.services import Inference
from rolloutd.inference.engines.base import Refused
from rolloutd.inference.engines.sglang.attach import AttachedSGLang
from rolloutd.inference.workers.adapter_names import check_adapter
from rolloutd.inference.workers.tensor_names import TensorNames
from tests.inference.engines.test_launching import SIMULATE, servers
from tests.support import adapters, models, updates, wrappers
from tests.support.cluster import rollouts_of, task
from tests.support.loop import until

LORA = {"lora": True}


@pytest.fixture
def real(cluster):
    cluster.start(task(sampling={"max_tokens": 5}), workers=0, inference=LORA, max_staleness=None)
    cluster.start_inference(engine="transformers")
    return cluster


def start(cluster, workers=1, **production):
    simulator = {"enable_lora": True, "enable_memory_saver": True, "scores_prompts": False}
    return cluster.start(workers=workers, simulator=simulator, inference=LORA, **production)


def step(cluster, number):
    cluster.check_tokens(cluster.batch(number, size=4))
    return cluster.client.update_weights(
        model_step=number, path=adapters.simulated(cluster, number)
    )


def check_for_sglang(adapter, model_dir):
    engine = AttachedSGLang(
        "http://127.0.0.1", SimpleNamespace(inference=Inference())
    )  # Nothing is sent to it.
    check_adapter(str(adapter), TensorNames(str(model_dir), enabled=True), engine)


def base_loads(simulator):
    return simulator.paths.count("/update_weights_from_disk")


def test_each_way_of_sending_an_adapter_gives_pefts_logprobs(real):
    adapters.send_adapters(real)


def test_an_adapter_is_found_inside_every_wrapper_and_peft_reads_it_back(real, model_dir):
    real.batch(1)
    model = adapters.adapted(model_dir, 1, use_rslora=True)
    twin = adapters.adapted(model_dir, 1, use_rslora=True)
    with wrappers.process_group(real.folder):
        wrappers.compiled(model.get_base_model())  # It wraps layers in place.
        wrapped = torch.nn.parallel.DistributedDataParallel(model)

        result = real.client.update_weights(model_step=1, model=wrapped, path=real.folder / "1")

    assert result.check_gap < 1e-3
    updates.assert_serves(real, 1, twin)
    read_back = peft.PeftModel.from_pretrained(models.load(model_dir), real.folder / "1")
    updates.assert_serves(real, 1, read_back)


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_two_fsdp2_ranks_send_one_adapter(real):
    updates.send_sharded_models(real, "lora alone broadcast", "lora alone folder")


def test_an_adapter_over_another_base_never_serves_and_the_last_one_returns(real, model_dir):
    real.batch(1)
    held = adapters.adapted(model_dir, 1)
    real.client.update_weights(model_step=1, model=held)
    real.batch(2)
    other = adapters.adapted(models.write_model(real.folder / "other", seed=5), 2)

    with pytest.raises(rolloutd.WeightsRejected, match=r"trainer's model by .* load it again"):
        real.client.update_weights(model_step=2, model=other)
    with pytest.raises(rolloutd.WeightsRejected, match=r"nothing was sent: inference\.lora"):
        real.client.update_weights(model_step=2, tensors={"model.norm.weight": torch.ones(64)})

    assert models.worst_logprob_error(real.batch(3).groups, {1: held}) < 1e-3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alpha_pattern": {"q_proj": 99}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
        ({"use_rslora": True}, "engines ignore use_rslora"),
        ({"target_modules": ["v_proj"]}, "v_proj without q_proj"),
        ({"target_modules": ["q_proj"]}, "q_proj without v_proj"),
        ({"target_modules": ["up_proj"]}, "up_proj without gate_proj"),
        ({"target_modules": ["embed_tokens"]}, "no place for .*embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore")  # peft's own.
def test_an_adapter_that_sglang_would_misread_is_refused(model_dir, tmp_path, options, words):
    adapters.adapted(model_dir, 1, **options).save_pretrained(tmp_path)

    with pytest.raises(Refused, match=words):
        check_for_sglang(tmp_path, model_dir)


def test_a_damaged_adapter_is_refused(model_dir, tmp_path):
    adapters.adapted(model_dir, 1).save_pretrained(tmp_path)
    config, file = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    settings, tensors = json.loads(config.read_text()), load_file(file)

    def refusal():
        with pytest.raises(Refused) as raised:
            check_for_sglang(tmp_path, model_dir)
        return str(raised.value)

    config.write_text(json.dumps(settings | {"r": 8}))
    assert "has the shape (4, 128), not (8, 128)" in refusal()
    config.write_text(json.dumps(settings | {"r": "4"}))
    assert "needs a positive r" in refusal()
    config.write_text(json.dumps(settings))
    save_file({name: t.clone() for name, t in tensors.items() if "lora_A" in name}, file)
    assert "lacks base_model.model.model.layers.0.mlp.down_proj.lora_B" in refusal()
    file.write_bytes(file.read_bytes()[:-10])
    assert "damaged or still being written" in refusal()
    (tmp_path / "optimizer.safetensors").touch()
    assert "would read optimizer.safetensors" in refusal()


def test_a_model_that_is_more_or_less_than_one_adapter_is_refused(model_dir, tmp_path):
    thawed, merged = adapters.adapted(model_dir, 1), adapters.adapted(model_dir, 1)
    thawed.get_base_model().model.norm.requires_grad_()
    merged.merge_adapter()
    wrong = {
        "must have a peft LoRA adapter": models.load(model_dir),
        r"cannot hold model\.norm\.weight": thawed,
        "merged or disabled": merged,
        "use_dora": adapters.adapted(model_dir, 1, use_dora=True),
    }

    for words, model in wrong.items():
        with pytest.raises(rolloutd.InvalidRequest, match=words):
            write_folder(ModelWeights(model), tmp_path, lora=True)


def test_every_request_names_its_adapter_and_old_ones_are_unloaded(cluster):
    start(cluster)
    for number in 1, 2, 3:
        step(cluster, number)
    earlier = len(cluster.simulator.requests)

    cluster.check_tokens(cluster.batch(4))

    [(name, path)] = cluster.simulator.state.engine.adapters.items()
    assert path == str(cluster.folder / "adapter-3")
    assert {request["lora_path"] for request in cluster.simulator.requests[earlier:]} == {name}
    assert base_loads(cluster.simulator) == 1


def test_an_interrupted_rollout_goes_on_under_the_next_adapter(cluster):
    buffer = start(cluster, strategy="continuous", max_staleness=None, max_buffered_batches=1)
    cluster.simulator.faults(hold_all_at=3, hold_next_at=[1000] * 2)
    cluster.batch(1, size=1)
    until(lambda: cluster.simulator.state.engine.held)

    buffer.update_weights(model_step=1, path=adapters.simulated(cluster, 1))
    cluster.simulator.faults()

    cluster.check_tokens(batch := cluster.batch(2, size=1))
    assert {0, 1} in [set(rollout.response_model_steps) for rollout in rollouts_of(batch)]


def test_a_late_joiner_with_other_weights_gets_the_base_and_the_adapter(cluster):
    start(cluster)
    step(cluster, 1)
    late = cluster.add_simulator(enable_lora=True)
    late.state.engine.weights = "an earlier run's"

    cluster.services.pop().stop()
    cluster.start_inference(late)

    cluster.until_ready(1)
    cluster.check_tokens(cluster.batch(2))


def test_services_that_restart_go_on_naming_the_adapter_that_the_server_holds(cluster):
    start(cluster)
    step(cluster, 1)

    cluster.restart(inference=LORA)

    cluster.check_tokens(cluster.batch(2, size=4))
    assert cluster.simulator.paths.count("/load_lora_adapter") == 1
    step(cluster, 2)
    assert len(cluster.simulator.state.engine.adapters) == 1


def test_a_checkpoint_brings_its_adapter_back(cluster):
    buffer = start(cluster)
    step(cluster, 1)
    buffer.save("first", train_step=1)
    step(cluster, 2)

    buffer.resume("first", replace=True)

    cluster.check_tokens(batch := cluster.batch(2))
    assert {step for r in rollouts_of(batch) for step in r.response_model_steps} == {1}


def test_released_weights_come_back_beneath_the_next_adapter(cluster):
    buffer = start(cluster)
    cluster.batch(1)
    buffer.release_memory()
    buffer.restore_memory(["weights"])

    buffer.update_weights(model_step=1, path=adapters.simulated(cluster, 1))
    buffer.restore_memory()

    cluster.check_tokens(cluster.batch(2))


def test_a_refused_adapter_and_a_load_by_hand_leave_the_old_adapter_serving(cluster):
    buffer = start(cluster, max_staleness=None)
    step(cluster, 1)
    cluster.batch(2)

    with pytest.raises(rolloutd.WeightsRejected, match=r"max-lora-rank.*old weights keep serving"):
        buffer.update_weights(model_step=2, path=adapters.simulated(cluster, 2, r=128))
    buffer.pause_produce()
    with pytest.raises(rolloutd.Conflict, match="give it to update_weights"):
        buffer.continue_produce(model_step=2)
    buffer.continue_produce()

    cluster.check_tokens(cluster.batch(3))


def test_a_service_that_would_take_whole_weights_is_refused(cluster):
    start(cluster, workers=0)

    cluster.start_inference(cluster.add_simulator(), lora=False)

    until((service := cluster.services.pop()).task.done)
    assert "inference/lora is false here and true there" in str(service.task.exception())


def test_a_server_without_lora_says_so_before_it_serves(cluster):
    buffer = cluster.start(workers=0, inference=LORA)

    cluster.start_inference(cluster.add_simulator())

    until(lambda: any("with --enable-lora" in (w.error or "") for w in buffer.status().workers))
    assert buffer.status().workers[0].state == "failed"


def test_two_workers_take_one_broadcast_and_their_copies_do_not_pile_up(cluster, model_dir):
    buffer = start(cluster, workers=2)
    copies = cluster.folder / ".rolloutd" / "adapters"
    shutil.copytree(adapters.simulated(cluster, 0), copies / "received-by-a-killed-service")
    cluster.weights[0] = str(model_dir)

    for number in 1, 2, 3:
        cluster.batch(number)
        result = buffer.update_weights(model_step=number, model=adapters.adapted(model_dir, number))
        assert len(result.confirmed_workers) == 2

    assert len(list(copies.iterdir())) == 4
    cluster.services.pop().stop()
    assert list(copies.iterdir()) == []


@pytest.mark.slow
def test_a_launched_server_that_dies_gets_a_broadcast_adapter_back(cluster, model_dir):
    buffer = cluster.start(workers=0, inference=LORA)
    never_ends_a_load = ["--load-s", 100_000, "--median-tokens", 10, "--speedup", 30]
    cluster.start_inference(engine="sglang", sglang_command=SIMULATE, sglang_args=never_ends_a_load)
    cluster.until_ready(1, timeout=90)
    cluster.batch(1)
    buffer.update_weights(model_step=1, model=adapters.adapted(model_dir, 1))
    [copy] = (cluster.folder / ".rolloutd" / "adapters").iterdir()
    cluster.weights[1] = f"{model_dir} + {copy}"

    servers()[0].kill()
    cluster.until_ready(0)

    cluster.until_ready(1, timeout=90)
    cluster.check_tokens(cluster.batch(2))
