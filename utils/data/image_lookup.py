"""Finds the best image for one annotation, in time that does not grow with the number of images of that name.

A directory's *signature* is its path below the root without the role words, so `images/train`, `labels/train` and
`train/Annotations` have the same one. That expresses the conventions of YOLO, VOC and COCO with one rule.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from utils.data.annotations import ImageAnnotation
from utils.data.file_index import FileIndex
from utils.data.paths import (
    ANNOTATION_WORDS,
    IMAGE_WORDS,
    find_split_word,
    get_image_stem,
    get_path_key,
    normalize_file_name,
    parse_path,
    split_words,
    strip_role_words,
)
from utils.images import IMAGE_SUFFIXES

MASK_WORDS = {"mask", "masks", "trimap", "trimaps", "seg", "segmentation", "segmentations", "depth", "panoptic"}
MASK_WORDS |= {"segmentationclass", "segmentationobject", "pixelmaps", "semantic"}
MASK_SUFFIXES = {".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".pbm"}


class Evidence(NamedTuple):
    """What ties an annotation to an image's directory. It compares in order of strength."""

    is_written_path: bool = False
    matching_directory_count: int = 0
    """How many last directories the image shares with the written path or the sidecar file, without role words."""
    convention_rank: int = 0
    """3: equal signatures, with the annotation file's name. 2: the same split word. 1: equal signatures."""


@dataclass(frozen=True)
class ImageMatch:
    """The image for an annotation. `alternative` is another that fits equally well."""

    image: Path
    evidence: Evidence
    alternative: Path | None = None


@dataclass(frozen=True)
class DirectoryInfo:
    """A directory's normalized absolute `parts`, and what its names below the dataset's root state."""

    parts: tuple[str, ...]
    signature: tuple[str, ...]
    words: frozenset[str]
    split: str | None


class _Candidates:
    """Images of one stem, which are partitioned by feature on the first lookup."""

    def __init__(self) -> None:
        self.images: list[Path] = []
        self._subsets: dict[Hashable, _Candidates] = defaultdict(_Candidates)

    def prefer(self, feature: Hashable, get_features: Callable[[Path], Iterable[Hashable]]) -> _Candidates:
        """Return the candidates that have `feature`, or all of them if none does."""
        if not self._subsets:
            for image in self.images:
                for image_feature in set(get_features(image)):
                    self._subsets[image_feature].images.append(image)
        subset = self._subsets.get(feature, self)
        return self if len(subset.images) == len(self.images) else subset


class ImageLookup:
    """Looks up the images of `index`. Of two with one stem, those in `preferred_images` win a tie of paths."""

    def __init__(self, index: FileIndex, preferred_images: frozenset[Path] = frozenset()) -> None:
        self.index = index
        self.get_directory_info = cache(self._compute_directory_info)
        self._preferred_images = preferred_images
        self._candidates_by_stem: dict[str, _Candidates] = defaultdict(_Candidates)
        self._images_by_key: dict[str, list[Path]] = defaultdict(list)
        for image in index.images:
            self._candidates_by_stem[normalize_file_name(image.stem)].images.append(image)
            self._images_by_key[get_path_key(image)].append(image)

    def find_image(self, annotation: ImageAnnotation) -> ImageMatch | None:
        """Return the best image for `annotation`, without regard to other annotations."""
        written = annotation.written_path
        if not annotation.is_sidecar:
            return self._find_by_path(annotation, written) or self._find_by_path(annotation, _decode_url(written))
        own_name = annotation.source.stem  # a.xml and a.jpg.xml both describe a.jpg
        written_suffix = written.suffix if written.suffix.lower() in IMAGE_SUFFIXES else ""
        if Path(own_name).suffix.lower() not in IMAGE_SUFFIXES:
            own_name += written_suffix
        elif same_stem := self._candidates_by_stem.get(normalize_file_name(own_name)):  # a.tif.txt and a.tif.jpg
            is_own_suffix = written.name == own_name
            own_name += written_suffix if written_suffix and not is_own_suffix else same_stem.images[0].suffix
        match = self._find_by_path(annotation, written.parent / own_name)
        if match is None or not any(match.evidence):
            written_match = self._find_by_path(annotation, written)
            if match is None or (written_match and any(written_match.evidence)):
                return written_match
        return match

    def is_mask(self, image: Path) -> bool:
        """Return whether `image` has the file type and the directory of a segmentation mask."""
        words = self.get_directory_info(image.parent).words
        is_mask_directory = bool(words & MASK_WORDS or (words & ANNOTATION_WORDS and not words & IMAGE_WORDS))
        return is_mask_directory and image.suffix.lower() in MASK_SUFFIXES

    def _find_by_path(self, annotation: ImageAnnotation, written: Path) -> ImageMatch | None:
        if image := self._find_written_path(annotation, written):
            return ImageMatch(image, Evidence(is_written_path=True))
        stem = written.name if self.index.has_image(written.name) else get_image_stem(written)
        if written.suffix.lower() in IMAGE_SUFFIXES and self.index.has_image(written.stem):
            stem = written.stem
        candidates = self._candidates_by_stem.get(normalize_file_name(stem))
        if candidates is None:
            # keras-frcnn's and upstream's lists are relative to the working directory.
            is_external = not annotation.is_sidecar and _is_image_file(written)
            return ImageMatch(written, Evidence(is_written_path=True)) if is_external else None
        if len(candidates.images) > 1:
            for feature in self._iterate_preferences(annotation, written, stem):
                candidates = candidates.prefer(feature, self._iterate_features)
                if len(candidates.images) == 1:
                    break
        image, *alternatives = candidates.images[:2]
        return ImageMatch(image, self._weigh_evidence(annotation, written, image), next(iter(alternatives), None))

    def _find_written_path(self, annotation: ImageAnnotation, written: Path) -> Path | None:
        source_directory = annotation.source.parent
        if annotation.is_sidecar and (len(written.parts) < 2 or written.is_absolute()):
            return None  # A bare name states no directory, and an absolute path is stale once a dataset is copied.
        if images := self._images_by_key.get(get_path_key(source_directory / written)):
            return next((image for image in images if image.name == written.name), images[0])
        if len(written.parts) > 1 and not annotation.is_sidecar and _is_image_file(source_directory / written):
            return Path(os.path.normpath(source_directory / written))
        return None

    def _get_signatures(self, annotation: ImageAnnotation) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
        """Return the annotation file's signature with its name, if that adds anything, and without."""
        signature = self.get_directory_info(annotation.source.parent).signature
        name = "" if annotation.is_sidecar else strip_role_words(annotation.source.stem)
        return ((*signature, name) if name else None), signature

    def _get_split(self, annotation: ImageAnnotation) -> str | None:
        return annotation.split or self.get_directory_info(annotation.source.parent).split

    def _iterate_preferences(self, annotation: ImageAnnotation, written: Path, stem: str) -> Iterator[Hashable]:
        """Yield the features that the image should have, the most decisive first."""
        source = self.get_directory_info(annotation.source.parent)
        named_signature, signature = self._get_signatures(annotation)
        written_parts = _normalize_parts(written.parent)
        endings = list(_iterate_endings(written_parts))
        if not annotation.is_sidecar:
            yield ("signature", signature + compute_signature(written_parts)) if written_parts else None
            yield from (("ending", ending) for ending in endings if compute_signature(ending))
            yield "suffix", written.suffix.lower()
        yield "preferred"
        if not source.words & MASK_WORDS:
            yield "not a mask"
        yield "signature", named_signature
        if annotation.is_sidecar:
            yield "signature", signature
        yield "split", self._get_split(annotation)
        yield "signature", signature
        yield "suffix", written.suffix.lower()
        if source.words & ANNOTATION_WORDS and annotation.is_sidecar:
            yield "image directory"
        yield "directory", source.parts
        yield from (("ending", ending) for ending in endings)
        yield from (("ancestor", source.parts[:length]) for length in range(len(source.parts), 0, -1))
        yield from (("component", component) for component in reversed(named_signature or signature))
        yield from (("ending", ending) for ending in _iterate_endings(_normalize_parts(annotation.directory_hint)))
        yield "image directory"
        yield "stem", stem
        yield "lossy"  # Of a.jpg and a.png, only the second can be a mask.

    def _iterate_features(self, image: Path) -> Iterator[Hashable]:
        directory = self.get_directory_info(image.parent)
        yield from (("signature", directory.signature), ("directory", directory.parts))
        yield from (("suffix", image.suffix.lower()), ("stem", image.stem))
        yield from (("ending", ending) for ending in _iterate_endings(directory.parts))
        yield from (("ancestor", directory.parts[:length]) for length in range(1, len(directory.parts) + 1))
        yield from (("component", component) for component in directory.signature)
        conditional_features = {
            ("split", directory.split): directory.split is not None,
            "preferred": image in self._preferred_images,
            "not a mask": not self.is_mask(image),
            "image directory": bool(directory.words & IMAGE_WORDS),
            "lossy": image.suffix.lower() not in MASK_SUFFIXES,
        }
        yield from (feature for feature, is_present in conditional_features.items() if is_present)

    def _weigh_evidence(self, annotation: ImageAnnotation, written: Path, image: Path) -> Evidence:
        directory = self.get_directory_info(image.parent)
        named_signature, signature = self._get_signatures(annotation)
        if annotation.is_sidecar:
            common_ending = os.path.commonprefix([directory.signature[::-1], signature[::-1]])
            return Evidence(False, len(common_ending), int(directory.signature == signature))
        written_parts = _normalize_parts(written.parent)
        if written_parts and directory.signature == signature + compute_signature(written_parts):
            return Evidence(is_written_path=True)
        endings = (ending for ending in _iterate_endings(written_parts) if directory.parts[-len(ending) :] == ending)
        has_same_split = directory.split is not None and directory.split == self._get_split(annotation)
        ranks = {3: directory.signature == named_signature, 2: has_same_split, 1: directory.signature == signature}
        rank = next((rank for rank, applies in ranks.items() if applies), 0)
        return Evidence(False, len(compute_signature(next(endings, ()))), rank)

    def _compute_directory_info(self, directory: Path) -> DirectoryInfo:
        root = self.index.root
        names = directory.relative_to(root).parts if directory.is_relative_to(root) else directory.parts
        return DirectoryInfo(
            parts=Path(get_path_key(directory)).parts,
            signature=compute_signature(names),
            words=frozenset(word for name in names for word in split_words(name)),
            split=next(filter(None, map(find_split_word, reversed(names))), None),
        )


def compute_signature(names: Iterable[str]) -> tuple[str, ...]:
    """Return the directory `names` without their role words."""
    return tuple(filter(None, map(strip_role_words, names)))


def _normalize_parts(directory: Path) -> tuple[str, ...]:
    return tuple(map(normalize_file_name, directory.parts))


def _iterate_endings(parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the suffixes of `parts`, longest first."""
    return (parts[start:] for start in range(len(parts)))


def _decode_url(written: Path) -> Path:
    """Decode the percent escapes of VoTT and Label Studio, and the latter's `/data/local-files/?d=` prefix."""
    return parse_path(unquote(written.as_posix()).rpartition("?d=")[2])


def _is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path)
