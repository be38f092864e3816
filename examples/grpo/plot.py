"""Draws the held-out reward of some runs of train.py: python plot.py PICTURE OUT..."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

picture, *runs = map(Path, sys.argv[1:])
figure = Figure(figsize=(6, 3.4), layout="constrained")
panel = figure.subplots()
for run in runs:
    log = [json.loads(line) for line in (run / "log-0.jsonl").read_text().splitlines()]
    curve = {entry["step"]: entry["held_out_reward"] for entry in log if "held_out_reward" in entry}
    panel.plot(list(curve), list(curve.values()), marker="o", label=run.name)
panel.set(xlabel="Training step", ylabel="Held-out reward", ylim=(0, 1.03))
panel.spines[["top", "right"]].set_visible(False)
panel.legend(frameon=False)
figure.savefig(picture, dpi=110)
