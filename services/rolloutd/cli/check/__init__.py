"""`rolloutd check`: everything that can be verified without an engine or Redis."""

import asyncio

from rolloutd.buffer.datasets.catalog import Datasets
from rolloutd.cli.check.columns import check_columns
from rolloutd.cli.check.judges import check_labels, try_judges
from rolloutd.cli.check.rows import Rows
from rolloutd.cli.check.sandboxes import check_sandboxes
from rolloutd.config import Config
from rolloutd.errors import SetupError
from rolloutd.inference.engines.selection import sampling_fault
from rolloutd.inference.service import load_agents
from rolloutd.model.files import load_model_files
from rolloutd.serving import access


def check_all(config: Config, show: int, most_rows: int | None, sandboxes: int | None) -> None:
    """Prints warnings, and raises SetupError for a fault. A count that is None means all."""
    access.check_settings(config, config.buffer.host, "buffer.host")
    model = load_model_files(config.model, config.trust_remote_code)
    if fault := sampling_fault(config, model):
        raise SetupError(fault)
    tasks = [Rows(source, most_rows) for source in Datasets(config, model).sources.values()]
    load_agents(config, model)
    asyncio.run(try_judges(config, model, {}))  # They must load before their options are read.
    trials = {}
    for rows in tasks:
        if own := check_labels(config, rows, rows.check_prompts(model, show)):
            trials[rows] = own
        check_columns(rows)
    if trials:
        asyncio.run(try_judges(config, model, trials))
    asyncio.run(check_sandboxes(config, tasks, sandboxes))
    for warning in config.warnings():
        print(f"warning: {warning}")
    print("ok")
