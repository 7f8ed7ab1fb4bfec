import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from utils.detections import Detection, Detections
from utils.errors import UserError
from utils.media.crops import save_crops
from utils.output_directory import OutputDirectory

BOXES = np.array([[1, 2, 11, 22], [0.123, 0, 5, 5], [40, 30, 40, 30]], np.float32)
DETECTIONS = Detections(BOXES, np.float32([0.75, 0.6, 0.5]), np.array([1, 0, 1]), ("../cat", "dog"), 40, 30)


def test_iteration_and_integer_indices():
    assert DETECTIONS[0] == Detection("dog", 0.75, (1, 2, 11, 22), 1)
    assert list(DETECTIONS) == [DETECTIONS[0], DETECTIONS[np.int64(1)], DETECTIONS[-1]]
    with pytest.raises(IndexError):
        DETECTIONS[3]


@pytest.mark.parametrize("selection", [DETECTIONS.class_ids == 1, [True, False, True], [0, 2], (0, 2), np.s_[::2]])
def test_selection_keeps_the_metadata(selection):
    selected = replace(DETECTIONS, source="a.jpg")[selection]
    assert (selected.labels, selected.scores.tolist(), selected.source) == (["dog", "dog"], [0.75, 0.5], "a.jpg")
    assert selected[[]].boxes.shape == (0, 4)


def test_dicts_are_rounded_json():
    assert json.dumps(DETECTIONS.to_dicts()[1]) == '{"label": "../cat", "score": 0.6, "box": [0.12, 0.0, 5.0, 5.0]}'


def test_repr():
    expected = "Detections([dog 0.75, ../cat 0.60], size=40x30, source='a.jpg')"
    assert repr(replace(DETECTIONS[:2], source=Path("a.jpg"))) == expected
    assert "and 2 more" in repr(DETECTIONS[[0] * 12])
    failed = Detections.from_error(UserError("a.jpg: corrupt"), ("dog",), "a.jpg")
    assert (repr(failed), failed.to_dicts(), failed.source) == ("Detections(error='a.jpg: corrupt')", [], "a.jpg")


def test_crops_stay_in_their_directory_and_are_never_empty(tmp_path):
    paths = save_crops(Image.new("RGB", (40, 30)), DETECTIONS, OutputDirectory(tmp_path), "a.jpg")
    expected_names = ["crops/dog/a.jpg-1.jpg", "crops/%2E.%2Fcat/a.jpg-2.jpg", "crops/dog/a.jpg-3.jpg"]
    assert paths == [tmp_path / name for name in expected_names]
    assert [Image.open(path).size for path in paths] == [(10, 20), (5, 5), (1, 1)]
