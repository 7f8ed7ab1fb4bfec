"""A frozen backbone gives the same features every epoch, so it runs once for each view, in int8."""

import hashlib
import json
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from nets.builders.shape_inference import infer_model_shapes
from utils.files import write_atomically
from utils.training.augmentation import View
from utils.weights.checkpoint import Checkpoint

BACKBONE_SETTINGS = ("architecture", "stride_on", "stem_pool", "norm_epsilon", "pixel_mean")


class FeatureCache:
    """An entry's file name is a hash of everything that determines it, so a stale entry is never found.

    Args:
        disk_fraction: the entries take at most this fraction of the free disk space.
        checkpoint: the backbone's weights and activation ranges.
    """

    def __init__(self, directory: Path, disk_fraction: float, checkpoint: Checkpoint) -> None:
        from utils.export.int8_backbone import Int8Backbone  # ONNX Runtime, which a GPU run does not need

        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        used_bytes = sum(entry.stat().st_size for entry in directory.glob("*.npz"))
        self.remaining_bytes = disk_fraction * (shutil.disk_usage(directory).free + used_bytes) - used_bytes

        config, weights, ranges = checkpoint.config, checkpoint.weights, checkpoint.calibration.ranges
        settings = [getattr(config, name) for name in BACKBONE_SETTINGS]
        self.cache_key_hash = hashlib.sha256(json.dumps([settings, ranges], sort_keys=True).encode())
        for name in infer_model_shapes(config, 1).parts["backbone"].weight_shapes:
            self.cache_key_hash.update(weights[name].tobytes())
        self.backbone = Int8Backbone(weights, config, ranges, thread_count=1)  # each loader thread runs its own view
        self.scales = np.asarray(self.backbone.scales, np.float32)

    def get_features(self, view: View, fill: tuple[int, ...]) -> list[np.ndarray]:
        """Return each of the backbone's outputs as (h, w, C) uint8 multiples of `scales`."""
        key_hash = self.cache_key_hash.copy()
        key_hash.update(view.cache_key.encode())
        path = self.directory / f"{key_hash.hexdigest()[:32]}.npz"
        with suppress(OSError, zipfile.BadZipFile, ValueError, EOFError, KeyError), np.load(path) as entry:
            return [entry[f"arr_{level}"] for level in range(len(self.scales))]
        features = self.backbone.run(view.render(fill))
        byte_count = sum(values.nbytes for values in features)
        if byte_count <= self.remaining_bytes:
            self.remaining_bytes -= byte_count
            with write_atomically(path) as temporary_path:
                np.savez(temporary_path, *features)
        return features
