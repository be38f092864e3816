from tests.support.cluster import task

FREE = {"max_staleness": None}


def rows_solved(*chances, first=0):
    return [
        {"question": f"What is {n} + 1?", "solved": chance}
        for n, chance in enumerate(chances, start=first)
    ]


def judged_task(rows, name="sums", **settings):
    """Its rewards come from `rewards.by_chance`, and groups with equal ones are filtered."""
    judge = {"name": "rewards:by_chance", "scope": "group"}
    usual = {"judge": judge, "filter": "mixed_rewards", "group_size": 4}
    return task(name, rows=rows, sampling={"max_tokens": 3}, **usual | settings)
