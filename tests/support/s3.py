"""A real S3 server on loopback: MinIO, from conda-forge."""

import asyncio
import contextlib
import os
import subprocess

from pyarrow import fs

from rolloutd.system import conda
from tests.support.cluster import free_port
from tests.support.loop import until

_USER, _PASSWORD = "dummy-user", "dummy-password"


@contextlib.contextmanager
def s3_server(folder, monkeypatch):
    """Gives the server's process. This one, and its children, then find the bucket `s3://runs`."""
    program = asyncio.run(conda.fetched("MinIO", "minio-server", "Try again")) / "bin" / "minio"
    address = f"127.0.0.1:{free_port()}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    settings = {"ROOT_USER": _USER, "ROOT_PASSWORD": _PASSWORD, "UPDATE": "off", "BROWSER": "off"}
    env = {f"MINIO_{name}": value for name, value in settings.items()} | {"HOME": str(folder)}
    command = [program, "server", "--quiet", "--address", address, folder / "s3"]

    def has_bucket():
        with contextlib.suppress(OSError):
            store = fs.S3FileSystem(
                endpoint_override=f"http://{address}", allow_bucket_creation=True
            )
            store.create_dir("runs")
            return True

    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            until(has_bucket, 60)
            yield server
        finally:
            server.kill()
