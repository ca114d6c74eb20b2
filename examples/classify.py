"""Classify pictures with a PyTorch ResNet-50 that runs on a farcall server.

pip install 'farcall[torch]' transformers pillow
python examples/classify.py [PICTURE ...] [--server HOST:PORT]
"""

import argparse
import os

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

import farcall

MODEL = "microsoft/resnet-50"


def load_classifier(session, model):
    # torch.export would take a batch of one for a fixed size.
    example = torch.zeros(2, 3, 224, 224)
    exe = farcall.from_torch(model, (example,), dynamic_shapes=({0: "batch"},))
    return session.load(exe, progress=True)


def to_pixels(pictures):
    processor = AutoImageProcessor.from_pretrained(MODEL)
    return processor([p.convert("RGB") for p in pictures], return_tensors="pt").pixel_values


def draw_chequers():
    squares = np.indices((256, 256)) // 32
    return Image.fromarray(squares.sum(0) % 2 == 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", nargs="*", help="image files; by default, one that is drawn")
    parser.add_argument("--server", help="HOST:PORT; by default, a private server is started")
    arguments = parser.parse_args()
    try:
        pictures = {path: ImageOps.exif_transpose(Image.open(path)) for path in arguments.pictures}
    except OSError as error:
        parser.error(str(error))
    pictures = pictures or {"chequers": draw_chequers()}
    pixels = to_pixels(pictures.values())
    model = AutoModelForImageClassification.from_pretrained(MODEL)

    server, token = arguments.server, os.environ.get("FARCALL_TOKEN")
    with farcall.connect(server, token) if server else farcall.launch() as session:
        logits = load_classifier(session, model)(pixels)

    for name, chances in zip(pictures, torch.from_numpy(logits).softmax(1), strict=True):
        best = chances.argmax().item()
        print(f"{name}: {model.config.id2label[best]} ({chances[best]:.0%})")
    difference = np.abs(logits - model(pixels).logits.detach().numpy()).max()
    print(f"largest difference from PyTorch's logits: {difference:.1e}")


if __name__ == "__main__":
    main()
