from config import Config
from nets.anchors import generate_anchors, shift
from utils.presets import PRESETS


def test_classic_anchors():
    anchors = shift((38, 38), generate_anchors(Config())).numpy()
    assert anchors.shape == (12996, 4)
    assert anchors[0].tolist() == [-56, -56, 72, 72]
    assert anchors[3].tolist() == [-56, -120, 72, 136]
    assert anchors[9].tolist() == [-40, -56, 88, 72]


def test_paper_anchors():
    inclusive = shift((1, 1), generate_anchors(Config(**PRESETS["paper"]))).numpy() - [0, 0, 1, 1]
    assert inclusive.tolist() == [
        *([-84, -40, 99, 55], [-176, -88, 191, 103], [-360, -184, 375, 199]),
        *([-56, -56, 71, 71], [-120, -120, 135, 135], [-248, -248, 263, 263]),
        *([-36, -80, 51, 95], [-80, -168, 95, 183], [-168, -344, 183, 359]),
    ]
