"""Which torch `scripts/install-torch.sh` picks, with real pip and package indexes on loopback."""

import contextlib
import functools
import http.server
import os
import re
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from tests.support.web_proxy import WebProxy

pytestmark = pytest.mark.deploy

SCRIPT = Path(__file__).parents[2] / "scripts" / "install-torch.sh"
VERSION = re.search(r"^version=(.*)", SCRIPT.read_text(), re.M)[1]


@pytest.fixture
def index(tmp_path):
    """Gives the URL of an index that has empty wheels of torch in these versions."""

    def make(name, *versions):
        (folder := tmp_path / name / "torch").mkdir(parents=True)
        for version in versions:
            files = {
                "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n",
                "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "RECORD": "",
            }
            with zipfile.ZipFile(folder / f"torch-{version}-py3-none-any.whl", "w") as wheel:
                for file, text in files.items():
                    wheel.writestr(f"torch-{version}.dist-info/{file}", text)
        return f"http://127.0.0.1:{server.server_port}/{name}"

    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield make
        server.shutdown()


@pytest.fixture
def install(tmp_path):
    """Gives the versions that were installed, and the script's errors. The internet is cut off."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)

    def run(**variables):
        env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "TORCH_CPU": "1"}
        with WebProxy("127.0.0.1") as proxy:
            env |= proxy.variables | {"no_proxy": "127.0.0.1"} | variables
            command = [SCRIPT, tmp_path / "venv" / "bin" / "python", "--no-cache-dir"]
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
        found = [path.stem.removeprefix("torch-") for path in tmp_path.glob("venv/**/torch-*-info")]
        assert (done.returncode == 0) == bool(found)
        return found, done.stderr

    return run


def test_the_cpu_build_in_pips_own_sources_comes_first(index, install):
    mirror = index("mirror", VERSION, f"{VERSION}+cpu")

    assert install(PIP_INDEX_URL=mirror)[0] == [f"{VERSION}+cpu"]


def test_the_user_can_name_the_index_of_the_cpu_build(index, install):
    mirror, own = index("mirror", VERSION), index("own", f"{VERSION}+cpu")

    assert install(PIP_INDEX_URL=mirror, TORCH_INDEX=own)[0] == [f"{VERSION}+cpu"]


def test_with_only_a_mirror_it_takes_pypis_build_and_says_how_to_avoid_that(index, install):
    found, errors = install(PIP_INDEX_URL=index("mirror", VERSION))

    assert found == [VERSION]
    assert re.search(r"GB.*TORCH_INDEX", errors, re.S)


def test_a_named_index_that_never_answers_is_an_error(index, install):
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as silent:
        own = f"http://127.0.0.1:{silent.getsockname()[1]}"

        found, errors = install(PIP_INDEX_URL=index("mirror", VERSION), TORCH_INDEX=own)

    assert (found, "TORCH_INDEX does not answer" in errors) == ([], True)
