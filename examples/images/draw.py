"""Draws this example's pictures, and saves the model that it trains: python draw.py"""

import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE, RADIUS = 128, 14
PLACES = [(x, y) for x in (24, 64, 104) for y in (24, 64, 104)]
COLOURS = ("red", "green", "blue", "orange", "purple")

folder, numbers = Path(__file__).parent / "made", random.Random(1)
folder.mkdir(exist_ok=True)

for name, count in ("train", 64), ("held_out", 16):
    with (folder / f"{name}.jsonl").open("w") as rows:
        for number in range(count):
            picture, dots = Image.new("RGB", (SIDE, SIDE), "white"), numbers.randint(1, 4)
            for place in numbers.sample(PLACES, dots):
                ImageDraw.Draw(picture).circle(place, RADIUS, numbers.choice(COLOURS))
            picture.save(folder / f"{name}-{number}.png")
            row = {"question": "<image>How many dots are there?", "image": f"{name}-{number}.png"}
            print(json.dumps(row | {"answer": dots}), file=rows)

# The services and the trainer all take their settings for images from the model's folder. These
# give a picture one tile of 16 tokens, where the default is 17 tiles of 64.
small = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
loaders: Any = AutoProcessor, AutoModelForImageTextToText
loaders[0].from_pretrained(MODEL, **small).save_pretrained(folder / "model")
loaders[1].from_pretrained(MODEL).save_pretrained(folder / "model")
