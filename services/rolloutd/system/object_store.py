"""Opens a folder or an `s3://` URL."""

import os
from pathlib import Path

from pyarrow import fs

_CONNECT_S, _REQUEST_S = 5, 60


def open_location(location: str) -> tuple[fs.FileSystem, str]:
    """Gives the file system, and the location as that takes it: absolute, or BUCKET/KEY.

    S3 is set up by AWS's own variables and files, with `AWS_ENDPOINT_URL` for another server.
    """
    if not location.startswith("s3://"):
        return fs.LocalFileSystem(), str(Path(location).absolute())
    filesystem = fs.S3FileSystem(
        endpoint_override=os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL"),
        connect_timeout=_CONNECT_S,
        request_timeout=_REQUEST_S,
    )
    return filesystem, location.removeprefix("s3://").rstrip("/")
