"""`rolloutd check` says which columns a program gets."""

import pytest

import rolloutd
from rolloutd.buffer.datasets.source import PromptSource
from rolloutd.cli.check.columns import check_columns
from rolloutd.cli.check.rows import Rows
from rolloutd.config import load_config
from rolloutd.model.files import load_model_files
from tests.support.cluster import task

ROWS = [
    {"question": "Q", "label": n, "id": 7, "info": {"answer": n, "hint": "h", "y": n}}
    for n in range(3)
]


@pytest.fixture
def check(cluster, capsys):
    def check(rows=None, options=None, **dataset):
        agent = {"name": "program", "options": {"command": ["true"]} | (options or {})}
        cluster.configure(task(rows=ROWS, agent=agent, dataset=dataset))
        config = load_config(cluster.write_config())
        model = load_model_files(config.model, False)
        check_columns(Rows(PromptSource(config.tasks[0], model, config), rows))
        return capsys.readouterr().out

    return check


def test_it_lists_both_kinds_and_warns_of_a_column_that_always_equals_the_label(check):
    assert check().splitlines() == [
        "task sums: the program gets the columns id, info",
        "task sums: private, and kept from it: info.answer",
        "warning: task sums: the column info.y equals the label in all 3 rows. Add it to "
        "dataset.private_columns, or to public_columns.",
    ]
    assert check(private_columns=["info.y"]).endswith("kept from it: info.answer, info.y\n")
    assert "every column" in check(options={"give_label": True})


def test_a_misspelled_private_column_is_a_fault(check):
    with pytest.raises(rolloutd.Error, match=r"names info\.hnit, .* did you mean 'info\.hint'"):
        check(private_columns=["info.hnit"])
    assert "warning: task sums: dataset.private_columns" in check(2, private_columns=["late"])
