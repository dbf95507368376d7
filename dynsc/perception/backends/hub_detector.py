"""Any object detector from transformers."""

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from dynsc.perception.backends.network import Network, get_normalization, load_pretrained
from dynsc.perception.backends.protocol import NMS_IOU, Detection


class HubDetector:
    def __init__(self, name: str, frame_pixels: int, min_confidence: float, device: str) -> None:
        self._processor = AutoImageProcessor.from_pretrained(name)
        model = load_pretrained(AutoModelForObjectDetection, name).to(memory_format=torch.channels_last)
        self._network = Network(model, *get_normalization(self._processor), device)
        self._frame_pixels, self._min_confidence = frame_pixels, min_confidence
        self._class_names = model.config.id2label
        self.labels = frozenset(self._class_names.values())
        self.identity = self._network.identity

    def detect(self, frames: np.ndarray) -> list[list[Detection]]:
        network, (height, width) = self._network, frames.shape[1:3]
        scale, fixed_size = (self._frame_pixels / (height * width)) ** 0.5, self._processor.size
        input_size = (
            fixed_size.get("height") or round(height * scale),
            fixed_size.get("width") or round(width * scale),
        )
        output = network(network.preprocess_images(network.upload_images(frames), input_size))
        output.logits, output.pred_boxes = output.logits.float().cpu(), output.pred_boxes.float().cpu()
        results = self._processor.post_process_object_detection(
            output, threshold=self._min_confidence, target_sizes=[(height, width)] * len(frames)
        )
        limits = torch.tensor([width, height] * 2)
        return [
            self._apply_nms(result["boxes"].clamp(min=0).minimum(limits), result["scores"], result["labels"])
            for result in results
        ]

    def _apply_nms(self, boxes: Tensor, confidences: Tensor, class_ids: Tensor) -> list[Detection]:
        return [
            Detection(
                boxes[row].double().numpy(), self._class_names[int(class_ids[row])], float(confidences[row])
            )
            for row in nms(boxes, confidences, NMS_IOU)
            if (boxes[row, 2:] - boxes[row, :2]).min() >= 2
        ]
