"""The docs say what the product does."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
import yaml

import rolloutd
from tests.support import models
from tests.support.cluster import ADMIN_KEY, questions, task, write_rows

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page, mark):
    """The page's first Python example that holds `mark`."""
    return next(block for block in blocks(page, "python") if mark in block)


def test_the_readme_example_runs(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "train.jsonl", questions(50))
    cluster.configure()
    written = yaml.safe_load(blocks("README.md", "yaml")[0])
    cluster.settings |= {key: written[key] for key in written.keys() - {"model"}}
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator(scores_prompts=False), admin_api_key=ADMIN_KEY)
    trained = []

    program = example("README.md", "produce_batch").replace("127.0.0.1:50051", cluster.address)
    exec(program, {"train": trained.append, "model": models.load(cluster.model_dir)})

    assert [len(tensors.input_ids) for tensors in trained] == [32] * 3


def test_the_clients_first_example_runs(cluster, capsys):
    cluster.start(task(judge="math"))

    exec(
        example("docs/client.md", "rollout.answer").replace("127.0.0.1:50051", cluster.address), {}
    )

    assert len(capsys.readouterr().out.splitlines()) == 8


def test_the_example_of_a_training_step_changes_the_model(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = cluster.start(task(judge="plugins:length"), simulator={"scores_prompts": False})
    model = models.load(cluster.model_dir)
    before, optimizer = model.lm_head.weight.clone(), torch.optim.SGD(model.parameters(), lr=0.1)
    names = {"buffer": buffer, "model": model, "optimizer": optimizer, "torch": torch}

    exec(example("docs/training.md", "losses.dapo"), names)

    assert buffer.status().model_step == 1
    assert not torch.equal(before, model.lm_head.weight)

    before, names["reference"] = model.lm_head.weight.clone(), models.load(cluster.model_dir)
    exec(example("docs/training.md", "mini_batches"), names)

    assert (len(names["steps"]), names["loss"].metrics["kl"] > 0) == (2, True)
    assert not torch.equal(before, model.lm_head.weight)


def test_the_example_of_checkpoints_goes_on_where_it_stopped(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer, model, trained = cluster.start(), models.load(cluster.model_dir), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names = {"buffer": buffer, "model": model, "optimizer": optimizer, "train": trained.append}
    code = example("docs/training.md", "save_checkpoint")

    exec(code.replace("last_step=3", "last_step=2"), names)
    exec(code, names)

    assert [batch.train_step for batch in trained] == [1, 2, 3]
    assert buffer.status().model_step == 3


def test_the_example_judge_and_filter_run(cluster, tmp_path):
    (tmp_path / "rewards.py").write_text(
        example("docs/judges.md", "def brevity") + example("docs/judges.md", "def none_cut_off")
    )
    cluster.configure()
    judge = yaml.safe_load(blocks("docs/judges.md", "yaml")[1])
    cluster.settings["tasks"][0] |= judge | {"filter": "rewards:none_cut_off"}
    cluster.start_buffer()
    cluster.start_inference(cluster.add_simulator())

    rollout = cluster.batch(1).groups[0].rollouts[0]

    assert rollout.reward == rollout.reward_parts["correct"] - len(rollout.response_ids) / 2048


def test_the_example_of_sequences_runs(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0)

    exec(example("docs/sequences.md", "put_groups"), {"buffer": buffer})

    assert buffer.status().counts["archived"] == 1


def test_the_weighted_judge_runs(cluster):
    cluster.start(task(**yaml.safe_load(blocks("docs/judges.md", "yaml")[0])))

    assert cluster.batch(1).groups[0].rollouts[0].reward_parts.keys() >= {"right", "form"}


@pytest.mark.parametrize(
    ("agent", "reply"),
    [
        ("game:second_thoughts", "Check your answer"),
        (
            {"name": "multi_turn", "options": {"environment": "game:environment"}},
            "Not after 1 tries",
        ),
    ],
)
def test_the_example_agents_run(cluster, tmp_path, agent, reply):
    (tmp_path / "game.py").write_text(
        example("docs/agents.md", "def environment") + example("docs/agents.md", "second_thoughts")
    )
    cluster.start(task(agent=agent))
    cluster.simulator.script(["Nine"], ["1"])

    assert reply in cluster.batch(1, size=1).groups[0].rollouts[0].response


def test_the_loop_for_shared_gpus_runs(cluster):
    buffer = cluster.start(simulator={"enable_memory_saver": True})

    def train_and_save(batch, step):
        cluster.check_tokens(batch)
        assert "weights" in cluster.simulator.state.released
        return cluster.weights.setdefault(step, str(cluster.checkpoint(step)))

    exec(
        example("docs/training.md", "release_memory"),
        {"buffer": buffer, "train_and_save": train_and_save},
    )

    assert (buffer.status().model_step, buffer.status().released) == (2, [])


def test_the_example_of_an_outside_group_runs(cluster):
    buffer = cluster.start({"name": "outside"}, workers=0)

    exec(example("docs/datasets.md", "put_groups"), {"buffer": buffer, "rolloutd": rolloutd})

    assert cluster.batch(1, size=1).stats.reward_mean == 1


def test_every_curl_example_runs(cluster):
    buffer = cluster.start(task(), {"name": "outside", "weight": 0.01})
    cluster.batch(1)
    here = {"127.0.0.1:8000": cluster.url, "/weights/step-1": str(cluster.checkpoint(1))}
    lines = [
        line
        for page in PAGES
        for line in page.read_text().splitlines()
        if re.match("curl ['1-]", line)
    ]

    for line in lines:
        command = re.sub("|".join(here), lambda found: here[found[0]], line)
        done = subprocess.run(f"{command} -sS --fail-with-body", shell=True, capture_output=True)
        assert done.returncode == 0, (line, done.stdout)

    status = buffer.status()
    assert (len(lines), status.model_step, status.tasks["outside"].counts["completed"]) == (
        27,
        1,
        1,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
