import pytest

from rolloutd.config import load_config
from rolloutd.errors import SetupError

SHORTEST = "model: org/name\ntasks: [{dataset: {path: train.jsonl}}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **environ):
        (tmp_path / "run.yaml").write_text(text)
        return load_config(tmp_path / "run.yaml", environ)

    return load


def with_task(settings):
    return f"model: m\ntasks: [{{dataset: d.jsonl, {settings}}}]"


def test_the_shortest_file_is_strictly_on_policy(load, tmp_path):
    config = load(SHORTEST)

    assert (config.production.strategy, config.production.max_staleness) == ("sync", 0)
    assert config.tasks[0].dataset.path == (tmp_path / "train.jsonl",)
    assert (config.state_dir, config.model) == (tmp_path / ".rolloutd", "org/name")
    assert config.warnings() == []


@pytest.mark.parametrize("strategy", ["async", "continuous"])
def test_the_other_strategies_have_their_own_defaults(load, strategy):
    config = load(SHORTEST + f"production: {{strategy: {strategy}}}")

    settings = config.task_production["default"]
    assert (settings.over_sample_threshold, settings.max_staleness) == (0.2, 1)
    assert (settings.enable_partial_rollout, settings.replay_policy) == (True, "staleness")
    assert config.warnings() == []


def test_variables_override_the_file(load):
    config = load(
        SHORTEST + "buffer: {grpc_port: 1, http_port: 2}",
        ROLLOUTD_BUFFER__GRPC_PORT="3",
        ROLLOUTD_INFERENCE__URLS="[http://127.0.0.1:1]",
        ROLLOUTD_INFERENCE__ADMIN_API_KEY="0123",
        ROLLOUTD_PRODUCTION__MAX_STALENESS="null",
    )

    assert (config.buffer.grpc_port, config.buffer.http_port) == (3, 2)
    assert config.inference.urls == ("http://127.0.0.1:1",)
    assert config.inference.admin_api_key.get_secret_value() == "0123"
    assert config.production.max_staleness is None
    assert "0123" not in repr(config.inference)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SHORTEST + "production: {max_stalenes: 1}", "production: .*did you mean 'max_staleness'"),
        (with_task("sampling: {top-p: 1}"), r"tasks\[0\]\.sampling: .*did you mean 'top_p'"),
        (SHORTEST + "eval_tasks: [{name: e, dataset: e.csv, weight: 2}]", "no use for weight"),
        (with_task("production: {strategy: async}"), "unknown key 'strategy'"),
        (with_task("group_size: 0"), r"tasks\[0\]\.group_size: .*greater than 0"),
        (with_task("weight: -1"), "weight: .*greater than or equal to 0"),
        (with_task("weight: 0"), "at least one task must have a weight"),
        (with_task("name: 'a b'"), "may hold only letters"),
        (with_task("sampling: {min_tokens: 9, max_tokens: 8}"), "min_tokens 9 exceeds"),
        (with_task("filter: mixed_rewards, group_size: 1"), "reject every group.*group_size is 1"),
        (with_task("filter: mixed_rewards, judge: none"), "reject every group.*no judge"),
        (with_task("filter: mixed_rewards, sampling: {temperature: 0}"), "reject.*greedy"),
        (SHORTEST + "production: {strategy: fast}", "'sync', 'async' or 'continuous'"),
        (SHORTEST + "inference: {urls: [localhost:1]}", "must start with http"),
        ("model: m\ntasks: [{dataset: a}, {dataset: b}]", "two tasks are named 'default'"),
        ("model: m\ntasks: []", "at least one task"),
        ("tasks: [{dataset: a}]", "model: this key is required"),
        ("model: [", "line 1: not valid YAML"),
        ("", "must be a YAML mapping"),
    ],
)
def test_a_bad_config_is_explained_in_one_line(load, text, words):
    with pytest.raises(SetupError, match=words) as raised:
        load(text)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("production", "words"),
    [
        ("over_sample_threshold: 0.5", "no effect under sync"),
        ("strategy: async, max_staleness: 0", "gains nothing"),
        ("strategy: continuous, enable_partial_rollout: false", "discards the unfinished"),
        ("strategy: async, max_token_staleness: 1", "no effect unless it is below"),
        ("strategy: async, max_buffered_batches: 1", "leaves no room"),
    ],
)
def test_settings_that_only_waste_tokens_get_a_warning(load, production, words):
    (warning,) = load(SHORTEST + f"production: {{{production}}}").warnings()
    assert words in warning
