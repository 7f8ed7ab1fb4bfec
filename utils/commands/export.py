"""The body of export.py: writes an export, loads it again, checks its parity, and only then gives it its name."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from utils.commands.log_messages import show_log_messages
from utils.devices import start_tensorflow
from utils.errors import UserError
from utils.export.parity import ParityError, ParityReference
from utils.files import convert_write_errors, iterate_files, remove_stale_temporary_files, reserve_temporary_path
from utils.images import is_image
from utils.inference.predictor import Predictor
from utils.run_settings import find_run_settings, read_run_settings
from utils.runtime.engine import Engine
from utils.runtime.onnx_engine import load_onnx_export
from utils.settings import Settings
from utils.weights.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

DEFAULT_DIRECTORY = Path("exports")
DEFAULT_SUFFIXES = {"savedmodel": "_savedmodel", "onnx": ".onnx", "h5": "_compact.h5"}


@dataclass(frozen=True)
class ExportResult:
    """`divergence` is that of `compute_score_divergence`, on `image_count` images."""

    path: Path
    divergence: float
    image_count: int


def run_export(
    settings: Settings, export_format: str, int8: bool, output_path: Path | None, image_directory: Path | None
) -> int:
    """Call `export_model`, print its result, and return the exit code."""
    show_log_messages()
    result = export_model(Predictor(settings), export_format, int8, output_path, image_directory)
    paths = iterate_files(result.path) if result.path.is_dir() else [result.path]
    print(f"On {result.image_count} images, its scores diverge from the model's by {result.divergence:.1%}.")
    print(f"Wrote {result.path} ({sum(path.stat().st_size for path in paths) / 1e6:.0f} MB)")
    return 0


def export_model(
    predictor: Predictor,
    export_format: str,
    int8: bool = False,
    output_path: Path | None = None,
    image_directory: Path | None = None,
) -> ExportResult:
    """Export the model of `predictor`, with its thresholds and overrides.

    Args:
        export_format: savedmodel, onnx or h5.
        int8: quantize an ONNX export.
        output_path: must not exist. None: a name in exports/.
        image_directory: the images of the parity check. None: the run's data, else the sample images.
    """
    if export_format not in DEFAULT_SUFFIXES:
        raise UserError(f"format: expected one of {', '.join(DEFAULT_SUFFIXES)}, got {export_format!r}")
    if int8 and export_format != "onnx":
        raise UserError(f"--int8: expected --format onnx, got {export_format}")
    if int8 and predictor.settings.exact:
        raise UserError("--int8 cannot be combined with --exact, which computes in float32")
    model_path = predictor.model.resolve()
    output_path = output_path or _get_default_path(model_path, export_format, int8)
    if output_path.exists():
        raise UserError(f"{output_path}: exists already. Remove it, or pass another --out")
    if (output_path.suffix.lower() == ".onnx") != (export_format == "onnx"):
        raise UserError(f"{output_path}: the name of an ONNX export, and of no other, ends in .onnx")
    image_paths = _find_parity_images(image_directory, model_path)
    checkpoint = predictor.checkpoint()
    if int8 and not checkpoint.calibration.ranges:
        raise UserError(f"{predictor.model}: has no int8 calibration, which the end of a train.py run adds")

    start_tensorflow()
    from utils.runtime.tensorflow_engine import create_tensorflow_engine

    reference = ParityReference(create_tensorflow_engine(checkpoint), image_paths)
    if output_path.parent == DEFAULT_DIRECTORY:  # any other may be the root of a large tree
        remove_stale_temporary_files(DEFAULT_DIRECTORY)
    with convert_write_errors(output_path), reserve_temporary_path(output_path.parent, output_path.suffix) as path:
        try:
            divergence = reference.check_parity(_write_and_reload(checkpoint, export_format, int8, path))
        except ParityError as error:
            raise UserError(f"{output_path}: not written: {error}. To check other images, pass --photos") from error
        path.rename(output_path)
    return ExportResult(output_path, divergence, len(reference.images))


def _get_default_path(model_path: Path, export_format: str, int8: bool) -> Path:
    name = model_path.parent.name if model_path.stem == "best" else model_path.stem
    return DEFAULT_DIRECTORY / f"{name}{'_int8' if int8 else ''}{DEFAULT_SUFFIXES[export_format]}"


def _find_parity_images(directory: Path | None, model_path: Path) -> Iterable[Path]:
    if directory and not directory.is_dir():
        raise UserError(f"{directory}: no such directory")
    if directory is None and (run_settings_path := find_run_settings(model_path)):
        directory = Path(read_run_settings(run_settings_path)["data"] or model_path)
    return filter(is_image, iterate_files(directory)) if directory else ()


def _write_and_reload(checkpoint: Checkpoint, export_format: str, int8: bool, path: Path) -> Engine:
    from utils.export.onnx_graph import build_onnx_model
    from utils.export.saved_model import write_saved_model
    from utils.runtime.tensorflow_engine import create_tensorflow_engine, load_saved_model

    if export_format == "h5":
        write_checkpoint(checkpoint, path, compact=True)
        engine = create_tensorflow_engine(read_checkpoint(path))
        return replace(engine, info=replace(engine.info, precision="float16"))
    if export_format == "savedmodel":
        write_saved_model(checkpoint, path)
        return replace(load_saved_model(path), resizes_in_graph=True)
    path.write_bytes(build_onnx_model(checkpoint, int8, standalone=True).SerializeToString())
    return replace(load_onnx_export(path), resizes_in_graph=True)
