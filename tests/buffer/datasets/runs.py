"""The runs that are stored by each version of the reader. Each has delivered its rows 0 and 1."""

from tests.support.cluster import task

CHOICES = [
    {"question": f"Which is {n}?", "choices": ["x", "y", "z"], "answer": 2} for n in range(8)
]
RUNS = {
    "plain": task(rows=8),
    "keys": task(rows=CHOICES, dataset={"prompt_key": "question", "label_key": "answer"}),
    "choices": task(rows=CHOICES),
}


def configure(cluster, name):
    cluster.run = name
    cluster.configure(RUNS[name], max_staleness=None, lease_s=1)
