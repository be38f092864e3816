"""Records today's surface as a release: python -m tests.release.record tests/release/COMMIT

Then write the folder's `every_key.yaml` by hand, from the last release's.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import live
from tests.support.models import write_model

PROTO = Path(__file__).parents[2] / "proto"


def main(out):
    shutil.copytree(PROTO, out / "proto", ignore=shutil.ignore_patterns("worker.proto"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with live.running(folder, write_model(folder / "model")) as run:
            for kind, list_facts in live.FACTS.items():
                lines = (f"{fact}\n" for fact in sorted(set(list_facts(run))))
                (out / f"{kind}.txt").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
