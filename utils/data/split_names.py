"""Decides which file and directory names state a split: `train2017` does, and `blood-test` alone does not."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from utils.data.file_index import FileIndex
from utils.data.paths import ROLE_WORDS, SPLIT_WORDS, find_split_word, split_words

_GENERIC_WORDS = ROLE_WORDS | SPLIT_WORDS.keys() | {"set", "sets", "split", "dataset", "obj", "list", "dev", "files"}


def find_file_splits(paths: Iterable[Path], index: FileIndex) -> dict[Path, str]:
    """Return the split that the name of each annotation file or image list in `paths` states, if it states one."""
    return _find_stated_splits({path: path.stem for path in sorted(paths)}, index)


def find_directory_splits(directories: Iterable[Path], index: FileIndex) -> dict[Path, str]:
    """Return the split of each of `directories` that is in one, by its names below the root of `index`.

    The outermost name that has a sibling of another split decides, so `test/train` is a class directory in the test
    split. If there is none, the innermost name decides.
    """
    chains = {
        directory: [path for path in (*directory.parents[::-1], directory) if index.root in path.parents]
        for directory in sorted(directories)
    }
    splits = _find_stated_splits({path: path.name for chain in chains.values() for path in chain}, index)
    splits_by_parent = defaultdict(set)
    for path, split in splits.items():
        splits_by_parent[path.parent].add(split)
    directory_splits = {}
    for directory, chain in chains.items():
        if named := [path for path in chain if path in splits]:
            decisive = next((path for path in named if len(splits_by_parent[path.parent]) > 1), named[-1])
            directory_splits[directory] = splits[decisive]
    return directory_splits


def _find_stated_splits(names: dict[Path, str], index: FileIndex) -> dict[Path, str]:
    """A name with a qualifier, such as `pets_test`, needs a counterpart: `pets_train`, or a sibling `train`."""
    mentioned_splits = {path: split for path, name in names.items() if (split := find_split_word(name))}
    qualifiers = {path: frozenset(split_words(names[path])) - _GENERIC_WORDS for path in mentioned_splits}
    splits_by_qualifier, plain_splits_by_parent = defaultdict(set), defaultdict(set)
    for path, split in mentioned_splits.items():
        splits_by_qualifier[qualifiers[path]].add(split)
        if not qualifiers[path]:
            plain_splits_by_parent[path.parent].add(split)
    splits = {}
    for path, split in mentioned_splits.items():
        counterparts = (splits_by_qualifier[qualifiers[path]] | plain_splits_by_parent[path.parent]) - {split}
        has_abbreviation = not {"val", "trainval"}.isdisjoint(split_words(names[path]))
        if not qualifiers[path] or counterparts or has_abbreviation or (split == "train" and path.is_file()):
            splits[path] = split
        elif split != "train":
            kind = "name with a split word, but no counterpart for training: not taken as a split"
            index.report(kind, path, f"rename it to '{split}' if it is that split")
    return splits
