"""Finds the images and videos that command-line arguments name, and assigns each a unique output name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from utils.data.paths import normalize_file_name
from utils.errors import UserError
from utils.files import iterate_files
from utils.images import is_image

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".ogv"}
VIDEO_SUFFIXES |= {".ts", ".mts", ".m2ts", ".vob", ".mxf", ".asf", ".h264", ".h265", ".hevc", ".mjpeg", ".y4m"}
# Annotations and notes are expected beside images, so they are not reported as skipped.
SIDECAR_SUFFIXES = {".txt", ".xml", ".json", ".yaml", ".yml", ".csv", ".toml", ".md", ".xmp", ".aae", ".db", ".ini"}
MAX_STEM_BYTES = 200  # leaves room for suffixes under the usual file name limit of 255
NUMBERED_STEM_LENGTH = 48  # characters of at most 4 bytes each


@dataclass(frozen=True)
class Source:
    """An image, a video or a camera.

    Attributes:
        origin: The file's path, or the camera's index.
        name: The path of its drawn copy, relative to the output directory, and unique among the sources.
        is_video: Whether it is a video or a camera.
    """

    origin: Path | int
    name: Path
    is_video: bool = False

    def __str__(self) -> str:
        return f"camera {self.origin}" if isinstance(self.origin, int) else self.origin.as_posix()


class NameAllocator:
    """Makes file names unique, also on a case-insensitive file system."""

    def __init__(self) -> None:
        self._use_counts: Counter[str] = Counter()

    def allocate_name(self, name: Path) -> Path:
        """Return `name`, shortened if it is too long, and numbered if it is already allocated."""
        stem = name.stem.encode(errors="surrogateescape")
        if len(stem) > MAX_STEM_BYTES:
            name = name.with_stem(stem[:MAX_STEM_BYTES].decode(errors="ignore"))
        key = normalize_file_name(str(name))
        self._use_counts[key] += 1
        if self._use_counts[key] == 1:
            return name
        prefix = name.stem if len(stem) < MAX_STEM_BYTES - 10 else name.stem[:NUMBERED_STEM_LENGTH]
        return self.allocate_name(name.with_stem(f"{prefix}-{self._use_counts[key]}"))


def find_sources(arguments: Sequence[str]) -> tuple[list[Source], list[Path]]:
    """Expand each directory to the images below it. Videos and cameras are sources only if an argument names them.

    Returns:
        The sources, each once, and the files in the directories that are neither sources nor annotations.
    """
    allocator = NameAllocator()
    sources: dict[Path | int, Source] = {}
    skipped_paths = []

    def add_source(origin: Path | int, name: Path, is_video: bool = False) -> None:
        key = origin.absolute() if isinstance(origin, Path) else origin
        if key in sources:
            return
        output_suffixes = (".mp4",) if is_video else (".jpg", ".jpeg", ".png")
        if name.suffix.lower() not in output_suffixes:
            name = name.with_name(name.name + output_suffixes[0])
        sources[key] = Source(origin, allocator.allocate_name(name), is_video)

    for argument in arguments:
        path = Path(argument)
        if path.is_dir():
            prefix = Path(path.resolve().name if len(arguments) > 1 else "")
            for file_path in iterate_files(path):
                if is_image(file_path):
                    add_source(file_path, prefix / file_path.relative_to(path))
                elif file_path.suffix.lower() not in SIDECAR_SUFFIXES:
                    skipped_paths.append(file_path)
        elif path.exists():
            add_source(path, Path(path.name), path.suffix.lower() in VIDEO_SUFFIXES)
        elif argument.isdecimal():
            add_source(int(argument), Path(f"camera-{argument}"), is_video=True)
        else:
            raise UserError(f"{argument}: no such file or directory")
    skipped_paths = [path for path in skipped_paths if path.absolute() not in sources]
    if not sources:
        raise UserError(f"{', '.join(arguments)}: no images there. {describe_skipped_files(skipped_paths)}".strip())
    return list(sources.values()), skipped_paths


def describe_skipped_files(paths: Sequence[Path]) -> str:
    """Return a sentence that counts `paths` by suffix, or an empty string for none."""
    if not paths:
        return ""
    suffix_counts = Counter(path.suffix.lower() or "without a suffix" for path in paths)
    listing = ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts.most_common())
    hint = " A video is read only if it is an argument." if VIDEO_SUFFIXES & suffix_counts.keys() else ""
    return f"Skipped files that are not supported images: {listing}, such as {paths[0]}.{hint}"
