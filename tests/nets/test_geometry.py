import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from config import Config
from nets.geometry import box_iou, get_resized_size

quick_examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)
BOXES = st.tuples(*[st.floats(0, 900)] * 2, *[st.floats(10, 500)] * 2).map(
    lambda box: np.float32([[box[0], box[1], box[0] + box[2], box[1] + box[3]]])
)


@quick_examples
@given(BOXES, BOXES)
def test_iou_agrees_with_pycocotools(boxes_a, boxes_b):
    from pycocotools import mask

    as_coco = [[[*box[0, :2], *(box[0, 2:] - box[0, :2])]] for box in (boxes_a, boxes_b)]
    expected = mask.iou(*np.float64(as_coco), [0])
    np.testing.assert_allclose(box_iou(boxes_a, boxes_b), expected, atol=1e-4)
    np.testing.assert_allclose(box_iou(tf.constant(boxes_a), tf.constant(boxes_b), tf), expected, atol=1e-4)


@quick_examples
@given(st.integers(1, 30000), st.integers(1, 30000))
def test_resizing_is_capped_and_idempotent(height, width):
    size = get_resized_size(height, width, Config())
    assert min(size) >= 32 and (min(size) == 600 or max(size) == 1200)
    assert get_resized_size(*size, Config()) == size
