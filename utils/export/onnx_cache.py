"""The cache of ONNX models, keyed by a hash of everything that determines them."""

import hashlib
import inspect
import json
import logging
import os
import platform
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import platformdirs

from config import Config
from nets.architecture import ARCHITECTURES
from nets.builders.shape_inference import infer_model_shapes
from utils.errors import UserError
from utils.files import ROOT, compute_file_digest, write_bytes

MAX_ENTRY_COUNT = 20
SOURCE_PATTERNS = ("config.py", "nets/**/*.py", "utils/weights/*.py", "utils/export/*.py", "utils/runtime/*.py")
RESIZE_SETTINGS = ("min_size", "max_size")  # the caller resizes, so the graph does not depend on them

logger = logging.getLogger("frcnn")


def _compute_code_digests(architecture: str) -> list[str] | None:
    """Include the file that defines the architecture, which may be the user's. None if there is no such file."""
    try:
        architecture_path = Path(inspect.getfile(ARCHITECTURES[architecture]))
        paths = [path for pattern in SOURCE_PATTERNS for path in sorted(ROOT.glob(pattern))]
        return [compute_file_digest(path) for path in (architecture_path, *paths)]
    except OSError, TypeError:
        return None


class OnnxCacheEntry:
    """The model of the weights in `model_path`. Its file name holds the key, and the CRC-32 of the content.

    A model whose architecture was defined interactively is not cached.

    Args:
        options: the settings outside `config` that change the graph.
    """

    def __init__(self, model_path: Path, config: Config, classes: Sequence[str], options: Mapping[str, object]) -> None:
        settings = {name: value for name, value in asdict(config).items() if name not in RESIZE_SETTINGS}
        code_digests = _compute_code_digests(config.architecture)
        layers = repr(infer_model_shapes(config, len(classes)).layers)
        runtime = [version("onnxruntime"), platform.machine()]
        key = json.dumps([compute_file_digest(model_path), settings, classes, options, layers, code_digests, runtime])
        self.directory = Path(os.environ.get("FRCNN_CACHE") or platformdirs.user_cache_dir("frcnn")).resolve()
        self._stem = f"model-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        self._is_enabled = code_digests is not None

    def _get_path(self, content: bytes) -> Path:
        return self.directory / f"{self._stem}-{zlib.crc32(content):08x}.onnx"

    def read(self) -> bytes | None:
        """Return the serialized model, or None if it is absent. A corrupt file is deleted."""
        for path in self.directory.glob(f"{self._stem}-*.onnx"):
            with suppress(OSError):  # another process may have evicted it
                content = path.read_bytes()
                if path == self._get_path(content):
                    return content
                logger.warning("%s: its checksum does not match, so the model is built again", path)
                path.unlink()
        return None

    def write(self, content: bytes) -> None:
        """Store the serialized model, and evict the oldest entries. A failure is only logged."""
        if not self._is_enabled:
            return
        try:
            write_bytes(self._get_path(content), content)
        except UserError as error:
            logger.warning("The ONNX model is not cached. Set FRCNN_CACHE to a writable directory. %s", error)
            return
        with suppress(OSError):
            paths = sorted(self.directory.glob(f"model-{'?' * 32}-*.onnx"), key=lambda path: path.stat().st_mtime)
            for path in paths[:-MAX_ENTRY_COUNT]:
                path.unlink()
