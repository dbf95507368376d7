"""An ultralytics segmenter or detector. ultralytics is under the AGPL, and is an optional extra."""

import math
import os
from functools import partial

import numpy as np
import torch
from PIL import Image

from dynsc.perception.backends.network import identify_weights
from dynsc.perception.backends.protocol import NMS_IOU, Detection
from dynsc.utils.devices import resolve_device

# ultralytics reads these on import. They disable its automatic installs and its telemetry.
os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_VERBOSE="false")

_open_image = Image.open

from ultralytics import YOLO  # noqa: E402
from ultralytics.utils import nms  # noqa: E402

Image.open = _open_image  # ultralytics' patch tries to install a plugin for any unreadable image
# After its timeout, NMS returns no detections for the rest of a batch. `predict` has no option to disable it.
nms.non_max_suppression = partial(nms.non_max_suppression, max_time_img=math.inf)


class YoloDetector:
    """Uses `predict` and never `track`, whose state would leak between videos."""

    def __init__(self, weights: str, min_confidence: float, device: str) -> None:
        if not weights.endswith(".pt"):
            raise ValueError(f"expected trained weights in a .pt file, got '{weights}'")
        self._model, self._min_confidence, self._device = (
            YOLO(weights),
            min_confidence,
            resolve_device(device),
        )
        self.labels = frozenset(self._model.names.values())
        self.identity = identify_weights(self._model, torch.float32)

    def detect(self, frames: np.ndarray) -> list[list[Detection]]:
        results = self._model.predict(
            [np.ascontiguousarray(frame[..., ::-1]) for frame in frames],  # ultralytics expects BGR arrays
            conf=self._min_confidence,
            iou=NMS_IOU,
            agnostic_nms=True,
            retina_masks=True,  # in the frame's pixels, and not the letterbox's
            device=self._device,
            verbose=False,
        )
        detections = []
        for result in results:
            row = []
            for index, (*corners, confidence, label) in enumerate(result.boxes.data.tolist()):
                box = np.concatenate([np.floor(corners[:2]), np.ceil(corners[2:])])
                left, top, right, bottom = box.astype(int)
                mask = None
                if result.masks is not None:
                    mask = result.masks.data[index, top:bottom, left:right].float().cpu().numpy()
                if min(right - left, bottom - top) >= 2 and (mask is None or mask.any()):
                    row.append(Detection(box, result.names[int(label)], confidence, mask))
            detections.append(row)
        return detections
