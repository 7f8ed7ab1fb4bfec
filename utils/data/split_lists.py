"""The splits that image lists, such as VOC's ImageSets/Main/train.txt, and a data.yaml state."""

import re
from collections import defaultdict
from pathlib import Path

from utils.data.annotations import ImageAnnotation
from utils.data.data_yaml import DataYaml
from utils.data.file_index import FileIndex, read_probe
from utils.data.image_lookup import ImageLookup
from utils.data.pairing import pair_images
from utils.data.paths import (
    SPLIT_WORDS,
    find_split_word,
    get_image_stem,
    get_path_key,
    parse_path,
)
from utils.data.split_names import find_file_splits
from utils.errors import UserError

_MAX_TRAILING_COLUMNS = 8
_LAST_NUMERIC_COLUMN = re.compile(r"(.*?)[\s,]+-?\d+")


class SplitLists:
    """The listed splits of each image. A list applies to the images below its own directory, its *scope*."""

    def __init__(self, index: FileIndex, annotated_images: frozenset[Path], data_yamls: list[DataYaml]) -> None:
        self.splits_by_image: dict[Path, set[str]] = defaultdict(set)
        self.images_with_objects: set[Path] = set()
        """The images whose list entry has a class, so that a missing annotation file does not make them background."""
        self._index = index
        self._annotated_images = annotated_images
        self._annotated_directories = {
            parent
            for directory in {image.parent for image in annotated_images}
            for parent in (directory, *directory.parents)
        }
        self._training_scopes: set[Path] = set()
        lists = self._find_lists()
        locations = self._locate_yaml_splits(data_yamls)
        if locations:  # A data.yaml overrides the other lists, except those of test images.
            lists = {path: split for path, split in lists.items() if split == "test"}
        if lists or locations:
            self._lookup = ImageLookup(index, annotated_images)
        for path, split in lists.items():
            self._read_list(path, split)
        for split, location in locations:
            self._add_location(split, location)

    def is_listing_required(self, image: Path) -> bool:
        """Return whether a list of training images covers `image`, which then has no split unless it is listed."""
        return not self._training_scopes.isdisjoint(image.parents)

    def _find_lists(self) -> dict[Path, str]:
        main_lists, other_lists = defaultdict(list), []
        for path in self._index.get_files(".txt"):
            directory_names = [name.lower() for name in path.absolute().parts[-3:-1]]
            if directory_names == ["imagesets", "main"]:
                main_lists[path.parent].append(path)
            elif directory_names[:1] == ["imagesets"]:  # Layout, Segmentation and Action are other tasks.
                self._index.accounted_files.add(path)
            elif path not in self._index.accounted_files and self._is_list(path):
                other_lists.append(path)
        lists = find_file_splits(other_lists, self._index)
        for paths in main_lists.values():
            lists |= _name_main_lists(paths)
            self._index.accounted_files.update(paths)
        return lists

    def _is_list(self, path: Path) -> bool:
        if path.stem.lower() in SPLIT_WORDS:
            return True
        if not find_split_word(path.stem) or self._index.has_image(path.stem):
            return False
        lines = read_probe(path, 1024).decode(self._index.encoding, "replace").splitlines()
        return any(self._has_image(self._parse_entry(line.strip())[0]) for line in lines[:5])

    def _has_image(self, written: Path) -> bool:
        return self._index.has_image(get_image_stem(written))

    def _parse_entry(self, line: str) -> tuple[Path, int]:
        """Return the image path on a list's line, and the number of numeric columns after it."""
        text = line
        for column_count in range(_MAX_TRAILING_COLUMNS):  # A name may itself end in a space and a number.
            written = parse_path(text)
            if written.suffix.lower() in (".xml", ".txt", ".json"):
                written = written.with_suffix("")
            if self._has_image(written):
                return written, column_count
            if not (match := _LAST_NUMERIC_COLUMN.fullmatch(text[:4096])):
                break
            text = match[1]
        first_column = parse_path(next(iter(line.split()), ""))  # PaddleDetection writes `image annotation`.
        return (first_column if first_column.suffix and self._has_image(first_column) else parse_path(line)), 0

    def _read_list(self, path: Path, split: str) -> None:
        self._index.accounted_files.add(path)
        scope = path.parent
        while scope != self._index.root and scope not in self._annotated_directories:
            if (scope / "JPEGImages").is_dir():  # a VOC year that has no annotations
                break
            scope = scope.parent
        if split in ("train", "trainval"):
            self._training_scopes.add(scope)
        column_counts = {}
        for _, line in self._index.iterate_lines(path):
            written, column_count = self._parse_entry(line)
            column_counts[ImageAnnotation(path, written, split=split)] = column_count
        if not column_counts:
            self._index.report("empty split list", path)
        pairing = pair_images(list(column_counts), self._lookup)
        for entry, column_count in column_counts.items():
            image, match = pairing.images.get(entry), pairing.rejected.get(entry)
            is_bare_name = len(entry.written_path.parts) == 1
            if match and match.alternative:
                raise UserError(f"{path}: '{entry.written_path}' could be {match.image} or {match.alternative}")
            if match and is_bare_name and match.image in self._annotated_images:
                image = match.image  # A list may draw on any directory in its scope.
            if image is None or (is_bare_name and scope not in image.parents):
                self._index.report("listed in a split, but there is no such image", path, str(entry.written_path))
                continue
            self.splits_by_image[image].add(split)
            if column_count > 1:
                self.images_with_objects.add(image)

    def _locate_yaml_splits(self, data_yamls: list[DataYaml]) -> list[tuple[str, Path]]:
        """Return each (split, directory or list) of the data.yaml files that exists."""
        root = self._index.root
        distinct_yamls: dict[Path, DataYaml] = {}
        for data_yaml in data_yamls:
            directory = data_yaml.path.parent if data_yaml.path.is_relative_to(root) else root
            first = distinct_yamls.setdefault(directory, data_yaml) if data_yaml.splits else data_yaml
            if first.splits != data_yaml.splits:
                raise UserError(f"{first.path} and {data_yaml.path} state different splits; give one of them as --data")
        if not distinct_yamls:
            return []
        directories = {parent for image in self._index.images for parent in image.parents}
        paths_by_key = {get_path_key(path): path for path in (*directories, *self._index.get_files(".txt"))}
        locations = []
        for directory, data_yaml in distinct_yamls.items():
            for split, written in data_yaml.splits:
                # Such paths are often another machine's, or start with a stray "..", so the longest ending decides.
                endings = [written.parts[start:] for start in range(len(written.parts) or 1)]
                keys = (get_path_key(base.joinpath(*ending)) for base in (directory, root) for ending in endings)
                location = next((paths_by_key[key] for key in keys if key in paths_by_key), None)
                if location is None:
                    self._index.report("split path that has no images", data_yaml.path, f"{split}: {written}")
                    continue
                locations.append((split, location))
                if split in ("train", "trainval"):
                    self._training_scopes.add(directory if len(distinct_yamls) > 1 else root)
        return locations

    def _add_location(self, split: str, location: Path) -> None:
        if location.is_file():
            self._read_list(location, split)
            return
        for image in self._index.images:
            if image.is_relative_to(location):
                self.splits_by_image[image].add(split)


def _name_main_lists(paths: list[Path]) -> dict[Path, str]:
    """Return the split of each list in one ImageSets/Main directory that states one."""
    splits, class_list_splits = {}, {}
    for path in paths:
        name = path.stem.lower()
        if name == "default":  # CVAT's name for the images that are in no subset
            splits[path] = "train"
        elif "_" not in name:
            splits[path] = find_split_word(name) or name
        elif (last_word := name.rpartition("_")[2]) in SPLIT_WORDS:
            class_list_splits[path] = SPLIT_WORDS[last_word]
    # VOC's cat_train.txt repeats train.txt for the classification task. VoTT writes only those.
    return splits if set(splits.values()) & set(SPLIT_WORDS.values()) else splits | class_list_splits
