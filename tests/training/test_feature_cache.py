import shutil
from dataclasses import replace

import numpy as np
from helpers import build_random_checkpoint

from nets.detector import Detector
from utils.training.augmentation import get_plain_view
from utils.training.calibration import measure_backbone_ranges
from utils.training.feature_cache import FeatureCache
from utils.weights.checkpoint import Calibration

FILL = (0, 0, 0)


def test_features_are_accurate_never_stale_and_within_the_disk_fraction(dataset, tmp_path, monkeypatch):
    samples, directory = dataset.splits["train"][:2], tmp_path / "cache"
    checkpoint = build_random_checkpoint(architecture="fpn")
    checkpoint = replace(checkpoint, calibration=Calibration(ranges=measure_backbone_ranges(checkpoint, samples)))

    def assert_accurate_features(cache, checkpoint, source):
        sample = replace(source, image=shutil.copy(source.image, tmp_path / "same_name.jpg"))
        view = get_plain_view(sample, checkpoint.config)
        expected_maps = Detector(checkpoint.weights, checkpoint.config, 2).run_backbone(view.render(FILL)[None])
        for quantized, scale, expected in zip(cache.get_features(view, FILL), cache.scales, expected_maps, strict=True):
            assert np.linalg.norm(quantized * scale - expected[0]) < 0.08 * np.linalg.norm(expected)

    assert_accurate_features(FeatureCache(directory, 0.0, checkpoint), checkpoint, samples[0])
    assert not list(directory.iterdir())

    cache = FeatureCache(directory, 0.25, checkpoint)
    assert_accurate_features(cache, checkpoint, samples[0])
    (entry_path,) = directory.iterdir()
    entry_path.write_bytes(b"PK\x03\x04 truncated")
    assert_accurate_features(cache, checkpoint, samples[0])
    assert_accurate_features(cache, checkpoint, samples[1])
    monkeypatch.setattr(cache.backbone, "run", None)  # a cache hit does not run the backbone
    assert_accurate_features(cache, checkpoint, samples[0])

    weights = checkpoint.weights | {"conv1/kernel": -checkpoint.weights["conv1/kernel"]}
    changed = replace(checkpoint, weights=weights)
    view = get_plain_view(samples[0], checkpoint.config)
    changed_features = FeatureCache(directory, 0.25, changed).get_features(view, FILL)
    assert not np.array_equal(changed_features[0], cache.get_features(view, FILL)[0])
