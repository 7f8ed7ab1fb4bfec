"""Times torchvision's Faster R-CNN, for benchmarks.speed and benchmarks.training: python torchvision_worker.py JOB.json

It imports nothing of this project and runs on Python 3.12, so that PyTorch can be in an environment of its own.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

MAX_LOADER_WORKERS = 8
RESIDUAL_GAIN = 0.1  # random weights under frozen batch norms overflow without it


class AnnotatedImages(torch.utils.data.Dataset):
    """Items are NumPy arrays: tensors would pass through /dev/shm, which is small in many containers."""

    def __init__(self, samples: list[dict[str, Any]]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        sample = self.samples[index]
        with Image.open(sample["image"]) as image:
            pixels = np.array(ImageOps.exif_transpose(image).convert("RGB"))
        boxes = np.array(sample["boxes"], np.float32).reshape(-1, 4)
        return pixels, {"boxes": boxes, "labels": np.array(sample["class_ids"], np.int64) + 1}


def build_model(class_count: int, min_size: int) -> torch.nn.Module:
    """`fasterrcnn_resnet50_fpn` as it is built for pretrained weights: the batch norms, stem and layer1 are frozen."""
    backbone = resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=FrozenBatchNorm2d, trainable_layers=3
    )
    for name, module in backbone.body.named_modules():
        if name.endswith("bn3"):
            module.weight.fill_(RESIDUAL_GAIN)
    return detection.FasterRCNN(backbone, class_count + 1, min_size=min_size, max_size=2 * min_size)


def convert_pixels(pixels: np.ndarray, device: torch.device) -> torch.Tensor:
    """(H, W, 3) uint8 -> (3, H, W) from 0 to 1."""
    return torch.from_numpy(pixels).to(device).permute(2, 0, 1) / 255


def measure_prediction(job: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Decode and detect in each of `job["paths"]`, with random weights, which pass every proposal to the RoI head."""
    model = getattr(detection, job["model"])(weights_backbone=None, num_classes=21, **job["options"]).to(device).eval()

    @torch.inference_mode()
    def run_pass(paths: list[str]) -> None:
        for path in paths:
            model([convert_pixels(np.array(Image.open(path).convert("RGB")), device)])[0]["boxes"].cpu()

    run_pass(job["paths"][: job["warm_up_count"]])
    start_time = time.perf_counter()
    run_pass(job["paths"])
    return {"image_count": len(job["paths"]), "seconds": time.perf_counter() - start_time}


def measure_training(job: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Run `job["batches"]` once to warm up, then repeat them for at least `job["seconds"]`."""
    model = build_model(job["class_count"], job["min_size"]).to(device).train()
    optimizer = torch.optim.SGD([value for value in model.parameters() if value.requires_grad], 1e-6, momentum=0.9)
    loader = torch.utils.data.DataLoader(
        AnnotatedImages(job["samples"]),
        batch_sampler=itertools.cycle(job["batches"]),
        num_workers=min(job["thread_count"], MAX_LOADER_WORKERS),
        collate_fn=list,
    )
    batches = iter(loader)

    def run_pass() -> float:
        """Return the seconds spent waiting for input."""
        input_seconds = 0.0
        for _ in job["batches"]:
            request_time = time.perf_counter()
            batch = next(batches)
            input_seconds += time.perf_counter() - request_time
            images = [convert_pixels(pixels, device) for pixels, _ in batch]
            targets = [{name: torch.from_numpy(item[name]).to(device) for name in item} for _, item in batch]
            with torch.autocast(device.type, torch.bfloat16, enabled=job["dtype"] == "bfloat16"):
                loss = torch.stack(list(model(images, targets).values())).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if not np.isfinite(loss.item()):  # which also waits for the device
            raise ArithmeticError(f"expected a finite loss, got {loss.item()}")
        return input_seconds

    warm_up_time = time.perf_counter()
    run_pass()
    start_time = time.perf_counter()
    input_seconds = [run_pass()]
    while time.perf_counter() - start_time < job["seconds"]:
        input_seconds.append(run_pass())
    return {
        "image_count": len(input_seconds) * sum(map(len, job["batches"])),
        "seconds": time.perf_counter() - start_time,
        "input_seconds": sum(input_seconds),
        "warm_up_seconds": start_time - warm_up_time,
    }


def run_job(job: dict[str, Any]) -> dict[str, float]:
    torch.manual_seed(0)
    torch.set_num_threads(job["thread_count"])
    measure = measure_prediction if job["mode"] == "prediction" else measure_training
    return measure(job, torch.device("cuda" if job["has_gpu"] else "cpu"))


if __name__ == "__main__":
    print(json.dumps(run_job(json.loads(Path(sys.argv[1]).read_text()))))
