"""`rolloutd doctor`: everything that can be verified only on the machine that will run it."""

import json
import logging
import platform
from dataclasses import asdict
from importlib import metadata
from typing import TYPE_CHECKING

import typer

from rolloutd.cli.output import AsJson
from rolloutd.cli.running import ConfigFile, run_until_signal
from rolloutd.client.progress import printable
from rolloutd.config import load_config
from rolloutd.model.files import load_model_files

if TYPE_CHECKING:
    from rolloutd.doctor.findings import Finding

_PACKAGES = {"rolloutd", "torch", "grpcio", "redis"}


def doctor(path: ConfigFile, as_json: AsJson = False) -> None:
    """Try the config's Redis, GPUs and engines. It loads the model into attached engines."""
    from rolloutd.doctor.checks import Doctor
    from rolloutd.inference.engines.selection import ENGINES

    config = load_config(path)
    model = load_model_files(config.model, config.trust_remote_code)
    checks = Doctor(config, model, (lambda _: None) if as_json else _print)
    run_until_signal(checks.run(), config.log_format, logging.ERROR)
    if as_json:
        wanted = _PACKAGES.union(ENGINES)
        versions = {d.name: d.version for d in metadata.distributions() if d.name in wanted}
        report = {
            "ok": checks.passed,
            "checks": [asdict(finding) for finding in checks.findings],
            "model": config.model,
            "platform": platform.platform(),
            "versions": versions | {"python": platform.python_version()},
        }
        print(json.dumps(report, indent=2))
    raise typer.Exit(0 if checks.passed else 1)


def _print(finding: "Finding") -> None:
    detail = " ".join(finding.detail.split())
    remedy = f"{'.' * (not detail.endswith('.'))} {finding.remedy}" if finding.remedy else ""
    print(printable(f"{finding.result:<8}{finding.check:<12}{detail}{remedy}"), flush=True)
