from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import read_rows
from PIL import Image

from utils.commands.predict import PredictJob
from utils.data.load import load_dataset
from utils.media.video import open_video

BOX = [16, 8, 48, 24]
SCENE = Image.new("RGB", (96, 64), (30, 180, 60))
SCENE.paste((230, 20, 20), BOX)
# Kr and Kb of ITU-R BT.709, BT.601 and BT.2020, by their H.273 code.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}


def write_video(path, content=SCENE, frame_count=6, rate=25, display=None, audio_seconds=0, codec="libx264", **fields):
    """`content` is a PIL image or a video frame, and `fields` are set on the encoder."""
    frame = av.VideoFrame.from_image(content) if isinstance(content, Image.Image) else content
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        encoder_options = {"crf": "5"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate, width=frame.width, height=frame.height, options=encoder_options)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for name, value in fields.items():
            setattr(stream.codec_context, name, value)
        if display:
            stream.set_display_rotation(display[0], hflip=display[1])
        for index in range(frame_count):
            frame.pts, frame.time_base = index, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
    return path


def read_frames(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def get_packet_spans(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size, packet.pts * packet.time_base) for packet in container.demux() if packet.size]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotation_and_mirroring_are_applied(run_predict, tmp_path, output_directory, degrees, is_mirrored):
    stored = SCENE.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_mirrored else SCENE
    rate = Fraction(30000, 1001)
    path = write_video(tmp_path / "a.mov", stored.rotate(-degrees, expand=True), 6, rate, (degrees, is_mirrored))
    assert run_predict(path) == 0
    rows = read_rows(output_directory)
    assert [(row["frame"], row["width"], row["height"]) for row in rows] == [(index, 96, 64) for index in range(6)]
    np.testing.assert_allclose(rows[3]["detections"][0]["box"], BOX, atol=1)
    with av.open(output_directory / "a.mov.mp4") as container:
        assert container.streams.video[0].average_rate == rate
        assert [(frame.width, frame.rotation) for frame in container.decode(video=0)] == [(96, 0)] * 6


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(
    ("colorspace", "width", "matrix"), [(1, 64, 1), (6, 64, 6), (9, 64, 9), (2, 64, 6), (2, 1280, 1)]
)
def test_colors_are_preserved(run_predict, tmp_path, output_directory, colorspace, width, matrix, is_full_range):
    rgb = np.array([30, 180, 60])

    def compute_yuv(is_full_range):
        red_weight, blue_weight = LUMA_WEIGHTS[matrix]
        luma = rgb @ [red_weight, 1 - red_weight - blue_weight, blue_weight]
        yuv = np.array([luma, (rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)])
        return np.rint(yuv + [0, 128, 128] if is_full_range else yuv * [219, 224, 224] / 255 + [16, 128, 128])

    source = av.VideoFrame(width, 32, "yuv420p")
    source.colorspace, source.color_range = colorspace, 1 + is_full_range
    for plane, value in zip(source.planes, compute_yuv(is_full_range), strict=True):
        plane.update(bytes([int(value)]) * plane.buffer_size)
    tags = {"colorspace": colorspace, "color_range": 1 + is_full_range, "color_primaries": 9, "color_trc": 18}
    path = write_video(tmp_path / "a.mp4", source, 2, **tags)
    with open_video(path) as video:
        np.testing.assert_allclose(next(video.iterate_frames()).to_image().getpixel((9, 9)), rgb, atol=2)
    assert run_predict(path) == 0
    drawn = read_frames(output_directory / "a.mp4")[0]
    np.testing.assert_allclose([bytes(plane)[9] for plane in drawn.planes], compute_yuv(False), atol=1)
    expected_tag = colorspace if width == 1280 else matrix
    assert (drawn.colorspace, drawn.color_range, drawn.color_primaries, drawn.color_trc) == (expected_tag, 1, 9, 18)


@pytest.mark.parametrize(("degrees", "expected_aspect"), [(0, Fraction(2)), (90, Fraction(1, 2))])
def test_pixel_aspect_is_preserved(run_predict, tmp_path, output_directory, degrees, expected_aspect):
    stored = SCENE.rotate(-degrees, expand=True)
    path = write_video(tmp_path / "a.mp4", stored, display=(degrees, False), sample_aspect_ratio=Fraction(2))
    assert run_predict(path, "--crop") == 0
    np.testing.assert_allclose(read_rows(output_directory)[0]["detections"][0]["box"], BOX, atol=2)
    assert Image.open(next(output_directory.glob("crops/*/*"))).width == pytest.approx(32 * expected_aspect, abs=2)
    with av.open(output_directory / "a.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == expected_aspect


@pytest.mark.parametrize("packet_index", [5, 6, 7, 19])
def test_corrupt_packet_loses_only_its_frame(run_predict, tmp_path, output_directory, capsys, packet_index):
    path = write_video(tmp_path / "a.mp4", frame_count=20)
    offset, size, lost_seconds = get_packet_spans(path)[packet_index]
    content = path.read_bytes()
    path.write_bytes(content[:offset] + b"\xff" * size + content[offset + size :])
    assert run_predict(path) == 1 and "a.mp4: skipped 1 corrupt frame" in capsys.readouterr().err
    expected = [(index, index / 25) for index in range(20) if index != lost_seconds * 25]
    assert [(row["frame"], row["seconds"]) for row in read_rows(output_directory)] == expected
    assert len(read_frames(output_directory / "a.mp4")) == 19


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "libx264"), ("mkv", "libx264"), ("avi", "mpeg4")])
def test_truncated_video_is_reported(run_predict, tmp_path, output_directory, capsys, suffix, codec):
    path = write_video(tmp_path / f"a.{suffix}", frame_count=40, codec=codec)
    path.write_bytes(path.read_bytes()[: get_packet_spans(path)[25][0]])
    assert run_predict(path) == 1 and f"a.{suffix}: truncated" in capsys.readouterr().err
    assert len(read_rows(output_directory)) == len(read_frames(next(output_directory.glob("*.mp4")))) == 25


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "mov"])
def test_longer_audio_is_not_truncation(run_predict, tmp_path, output_directory, suffix):
    assert run_predict(write_video(tmp_path / f"a.{suffix}", audio_seconds=2)) == 0
    assert len(read_rows(output_directory)) == 6


def test_odd_size_and_16_bit_gray(run_predict, tmp_path, output_directory):
    values = np.tile(np.arange(30000, 30033, dtype=np.uint16), (21, 1))
    path = write_video(
        tmp_path / "a.mkv", av.VideoFrame.from_ndarray(values, "gray16le"), codec="ffv1", pix_fmt="gray16le"
    )
    assert run_predict(path) == 0
    pixels = read_frames(output_directory / "a.mkv.mp4")[0].to_ndarray(format="rgb24")
    assert pixels.shape == (22, 34, 3) and pixels[10, 0, 0] < 15 and pixels[10, 31, 0] > 230


@pytest.mark.parametrize("dataset_format", ["voc", "yolo"])
def test_frame_stride_and_dataset(run_predict, tmp_path, output_directory, capsys, dataset_format):
    path = write_video(tmp_path / "a.mp4", frame_count=12)
    assert run_predict(path, "--frame-stride", 5, "--save", dataset_format) == 0
    assert "3 frames, " in capsys.readouterr().out
    assert [(row["frame"], row["seconds"]) for row in read_rows(output_directory)] == [(0, 0), (5, 0.2), (10, 0.4)]
    assert [frame.time for frame in read_frames(output_directory / "a.mp4")] == [0, 0.2, 0.4]
    samples = load_dataset(output_directory / dataset_format).splits["train"]
    assert [sample.image.name for sample in samples] == [f"a-frame{index:06d}.jpg" for index in (0, 5, 10)]
    np.testing.assert_allclose(samples[1].boxes, [BOX], atol=1)
    assert run_predict(path, "--frame-stride", 0) == 1 and "--frame-stride" in capsys.readouterr().err


def test_interrupt_keeps_the_frames_so_far(run_predict, tmp_path, output_directory, monkeypatch):
    record_result = PredictJob._record_result

    def record_and_interrupt(job, result):
        record_result(job, result)
        if result.frame_index == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(PredictJob, "_record_result", record_and_interrupt)
    assert run_predict(write_video(tmp_path / "a.mp4")) == 130
    assert len(read_rows(output_directory)) == len(read_frames(output_directory / "a.mp4")) == 3


def test_unreadable_video_and_missing_camera_are_named(run_predict, tmp_path, output_directory, capsys):
    (tmp_path / "bad.mp4").write_bytes(b"no video")
    assert run_predict(tmp_path / "bad.mp4", "97") == 1
    errors = capsys.readouterr().err
    assert "bad.mp4: cannot be read" in errors and "camera 97" in errors and read_rows(output_directory) == []


def test_reference_cases(run_predict, reference_directory, output_directory, capsys):
    directory = reference_directory / "cases/media"
    assert run_predict(*directory.glob("*.mp4"), "--confidence", 1) == 1
    assert capsys.readouterr().err.count("error: ") == 1
    assert len(read_frames(output_directory / "one_corrupt_packet.mp4")) == 59
    for name, step in (("bt709.mp4", 1), ("non_square_pixels.mp4", 1), ("mirrored.mp4", -1)):
        source, drawn = (
            read_frames(root / name)[0].to_ndarray(format="rgb24") for root in (directory, output_directory)
        )
        assert np.abs(source[:, ::step].astype(float) - drawn).mean() < 3


def test_trimmed_video_is_not_reported_as_truncated(run_predict, tmp_path, output_directory):
    """A cut without re-encoding keeps the frames before its start, and hides them with an edit list."""
    with av.open(write_video(tmp_path / "a.mp4", frame_count=20)) as source, av.open(tmp_path / "b.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                offset = 8 * packet.duration
                packet.pts, packet.dts, packet.stream = packet.pts - offset, packet.dts - offset, stream
                target.mux(packet)
    assert run_predict(tmp_path / "b.mp4") == 0
    assert [row["frame"] for row in read_rows(output_directory)] == list(range(12))


def test_frame_size_may_change(run_predict, tmp_path, output_directory):
    segments = [write_video(tmp_path / "segment.h264", image).read_bytes() for image in (SCENE, SCENE.reduce(2))]
    (tmp_path / "a.h264").write_bytes(b"".join(segments))
    assert run_predict(tmp_path / "a.h264") == 0
    assert [row["width"] for row in read_rows(output_directory)] == [96] * 6 + [48] * 6
    frames = read_frames(output_directory / "a.h264.mp4")
    assert len(frames) == 12
    np.testing.assert_allclose(frames[-1].to_image().getpixel((90, 60)), SCENE.getpixel((90, 60)), atol=6)
