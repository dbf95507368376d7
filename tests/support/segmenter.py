"""A small ultralytics segmenter, trained from scratch to find red and blue discs."""

__lazy_modules__ = ["ultralytics.cfg", "ultralytics.nn.tasks"]

import math
import random
from importlib import import_module

import numpy as np
import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import SegmentationModel

from tests.support.drawing import BLUE, RED, Shape, render_video

SIDE, STEPS, BATCH = 96, 220, 16
NETWORK = {
    "nc": 2,
    "backbone": [
        [-1, 1, "Conv", [width, 3, stride]] for width, stride in ((16, 2), (16, 2), (32, 2), (32, 1), (32, 1))
    ],
    "head": [[[4], 1, "Segment", ["nc", 8, 16]]],
}


def _sample_batch(rng):
    images, masks, rows = [], [], []
    for index in range(BATCH):
        discs = []
        for label in rng.sample([0, 1], rng.randint(1, 2)):
            radius = rng.uniform(0.08, 0.2)
            disc = Shape(*(rng.uniform(radius, 1 - radius) for _ in "xy"), radius, color=(RED, BLUE)[label])
            if all(
                math.dist((disc.x, disc.y), (other.x, other.y)) > radius + other.radius for other in discs
            ):
                discs.append(disc)
                rows.append([index, label, disc.x, disc.y, 2 * radius, 2 * radius])
                y, x = (np.mgrid[: SIDE // 4, : SIDE // 4] + 0.5) / (SIDE // 4)
                masks.append(np.hypot(x - disc.x, y - disc.y) < radius)
        background = (rng.randint(0, 40),) * 3
        images.append(
            render_video(
                lambda t, discs=discs: discs, seconds=0, size=(SIDE, SIDE), background=background
            ).frames[0]
        )
    table = torch.tensor(rows)
    return {
        "img": torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255,
        "batch_idx": table[:, 0],
        "cls": table[:, 1:2],
        "bboxes": table[:, 2:],
        "masks": torch.tensor(np.stack(masks)).float(),
    }


def train_segmenter(directory):
    import_module("dynsc.perception.backends.yolo")  # before ultralytics, whose telemetry it disables
    torch.manual_seed(0)
    model, rng = SegmentationModel(NETWORK, verbose=False), random.Random(0)
    model.args, model.names = get_cfg(overrides={"overlap_mask": False}), {0: "red", 1: "blue"}
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        model.train()(_sample_batch(rng))[0].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.criterion = None
    torch.save(
        {"model": model.eval(), "train_args": {"task": "segment", "imgsz": SIDE}}, directory / "discs.pt"
    )
    return directory / "discs.pt"
