"""Schemathesis sends whatever the OpenAPI spec allows, and much that it does not."""

import subprocess
import sys

import pytest

from tests.support.cluster import task


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_no_request_gets_a_5xx_reply(cluster, caplog):
    cluster.configure(task(judge="plugins:length"), {"name": "outside", "weight": 1e-3})
    cluster.start_buffer(history={})
    cluster.start_inference(cluster.add_simulator())
    cluster.step(1, size=4)
    cluster.client.save("0")
    flags = "--checks not_a_server_error,response_schema_conformance --phases coverage,fuzzing"
    flags += " --max-examples 20 --seed 1 --generation-database none --no-color"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{cluster.url}/openapi.json"]

    run = subprocess.run(
        [*command, *flags.split()], cwd=cluster.folder, capture_output=True, text=True
    )

    assert run.returncode == 0, caplog.text[-3000:] or run.stdout[-5000:] + run.stderr
    assert "Tested: 37" in run.stdout
