from types import SimpleNamespace

import numpy as np
import pytest
from helpers import build_random_checkpoint, run_main

from config import Config
from utils.commands import anchors as anchors_command
from utils.visualization.anchors import plot_anchor_grid, plot_rpn
from utils.weights.checkpoint import write_checkpoint


@pytest.fixture
def plotted_configs(monkeypatch):
    configs = []
    monkeypatch.setattr(
        anchors_command, "plot_anchor_grid", lambda config: configs.append(config) or plot_anchor_grid(config)
    )
    return configs


@pytest.mark.parametrize(("stride", "cell_count"), [(16, 7), (8, 13)])
def test_grid_follows_the_stride(stride, cell_count):
    axes = plot_anchor_grid(Config(min_size=100, rpn_stride=stride)).axes[0]
    centers = axes.collections[0].get_offsets()
    assert len(centers) == cell_count**2
    assert centers[:2].tolist() == [[stride / 2, stride / 2], [1.5 * stride, stride / 2]]


@pytest.mark.parametrize("stride", [8, 16])
def test_rpn_figure_marks_the_cell_of_highest_objectness(stride):
    row_count, column_count = 100 // stride, 150 // stride  # rounded down, as unpadded pooling does
    objectness = np.zeros((row_count, column_count, 9))
    objectness[2, 5, 3] = 1
    intermediates = SimpleNamespace(
        pixels=np.zeros((100, 150, 3), np.uint8),
        features=np.zeros((row_count, column_count, 4)),
        objectness=objectness.ravel(),
        proposals=np.array([[10, 10, 50, 50]]),
        proposal_scores=np.array([0.9]),
    )
    grid, marker = plot_rpn(intermediates, Config(rpn_stride=stride)).axes[0].collections
    assert len(grid.get_offsets()) == row_count * column_count
    assert marker.get_offsets().tolist() == [[5.5 * stride, 2.5 * stride]]


def test_flags_override_the_preset(plotted_configs, tmp_path):
    assert run_main("visualize_anchors", "--preset", "pytorch", "--anchor-box-scales", 32, "--out", tmp_path) == 0
    assert (plotted_configs[0].anchor_box_scales, plotted_configs[0].anchor_offset) == ((32,), 0)
    assert (tmp_path / "anchors.png").is_file()


def test_model_supplies_the_anchors(plotted_configs, tiny_model, tmp_path):
    assert run_main("visualize_anchors", "--model", tiny_model, "--out", tmp_path / "anchors.svg") == 0
    assert plotted_configs[0].anchor_box_scales == (24, 40, 64)


@pytest.mark.parametrize(("architecture", "title"), [("c4", "8 x 8 cells"), ("fpn", "16 x 16 cells")])
def test_image_figure_uses_the_feature_map_of_the_model(architecture, title, synthetic_dataset, tmp_path):
    write_checkpoint(build_random_checkpoint(architecture=architecture), tmp_path / "model.h5")
    arguments = ["--model", tmp_path / "model.h5", "--image", synthetic_dataset / "shapes_002.jpg"]
    assert run_main("visualize_anchors", *arguments, "--out", tmp_path / "anchors.svg") == 0
    assert title in (tmp_path / "anchors.svg").read_text()


def test_data_figure_reads_the_encoding_and_suggests_anchors(synthetic_dataset, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("方块\ncircle\n", "gbk")
    arguments = ["--data", synthetic_dataset, "--classes", tmp_path / "names.txt", "--encoding", "gbk"]
    assert run_main("visualize_anchors", *arguments, "--out", tmp_path) == 0
    stdout = capsys.readouterr().out
    assert "of 5 boxes" in stdout and "--anchor-box-scales" in stdout


def test_unsupported_suffix_is_refused(tmp_path, capsys):
    assert run_main("visualize_anchors", "--out", tmp_path / "anchors.txt") == 1
    assert "--out must end in" in capsys.readouterr().err
