"""Pairs annotations with images, and keeps one whose image is missing away from another image of that name.

A *group* is the sidecar files of one directory, or the entries of one file that name the same directory. Where the
rest of a group found its images decides whether a weaker match is plausible.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from utils.data.annotations import ImageAnnotation
from utils.data.image_lookup import Evidence, ImageLookup, ImageMatch, compute_signature
from utils.data.paths import normalize_file_name
from utils.images import IMAGE_SUFFIXES

GroupKey = tuple[Path, Path]


@dataclass
class Pairing:
    """The result for a list of annotations, each of which is in `images` or in `rejected`."""

    images: dict[ImageAnnotation, Path] = field(default_factory=dict)
    rejected: dict[ImageAnnotation, ImageMatch | None] = field(default_factory=dict)
    """The ambiguous or implausible match, or None if no image has the name."""


def pair_images(annotations: Sequence[ImageAnnotation], lookup: ImageLookup) -> Pairing:
    """Find the image of each annotation, in linear time. The result keeps the order of `annotations`."""
    matches = {annotation: lookup.find_image(annotation) for annotation in annotations}
    groups: dict[GroupKey, dict[ImageAnnotation, ImageMatch]] = defaultdict(dict)
    for annotation, match in matches.items():
        if match and not match.alternative:
            groups[_get_group_key(annotation)][annotation] = match
    match_filter = _MatchFilter(lookup, [match for group in groups.values() for match in group.values()])
    plausible: dict[ImageAnnotation, ImageMatch] = {}
    for group in groups.values():
        plausible |= match_filter.filter_group(group)
    accepted = _resolve_conflicts(plausible)

    pairing = Pairing()
    for annotation, match in matches.items():
        if match and annotation in accepted:
            pairing.images[annotation] = match.image
        else:
            pairing.rejected[annotation] = match
    return pairing


def _get_group_key(annotation: ImageAnnotation) -> GroupKey:
    if annotation.is_sidecar:
        return annotation.source.parent, Path()
    return annotation.source, annotation.written_path.parent


def _get_location(image: Path) -> tuple[Path, str]:
    return image.parent, image.suffix.lower()


class _MatchFilter:
    """Rejects the matches that are masks, or are in a directory that the annotation does not describe."""

    def __init__(self, lookup: ImageLookup, matches: list[ImageMatch]) -> None:
        self._lookup = lookup
        self._strongest_claims: dict[Path, Evidence] = defaultdict(Evidence)
        for match in matches:
            directory = match.image.parent
            self._strongest_claims[directory] = max(self._strongest_claims[directory], match.evidence)
        self._stems_by_location: dict[tuple[Path, str], set[str]] = defaultdict(set)
        for image in lookup.index.images:
            self._stems_by_location[_get_location(image)].add(normalize_file_name(image.stem))
        self._signatures = {lookup.get_directory_info(directory).signature for directory, _ in self._stems_by_location}
        self._directory_names = {signature[-1:] for signature in self._signatures}

    def filter_group(self, group: dict[ImageAnnotation, ImageMatch]) -> dict[ImageAnnotation, ImageMatch]:
        """Return the plausible matches of one group."""
        first = next(iter(group))
        required_evidence = max(match.evidence for match in group.values())
        if first.is_sidecar:  # The conventional directory is as good as a path that another file writes.
            signature = self._lookup.get_directory_info(first.source.parent).signature
            required_evidence = min(required_evidence, Evidence(False, len(signature), 1))
        home_directories = {match.image.parent for match in group.values() if match.evidence >= required_evidence}
        states_directory = first.is_sidecar or bool(first.written_path.parent.parts)
        is_confined = states_directory or any(
            self._lookup.get_directory_info(directory).signature for directory in home_directories
        )
        shadowed_locations = self._find_shadowed_locations(group)

        def is_plausible(annotation: ImageAnnotation, match: ImageMatch) -> bool:
            if match.evidence < required_evidence and is_confined and home_directories.isdisjoint(match.image.parents):
                return False
            written_suffix = annotation.written_path.suffix.lower()
            has_written_suffix = written_suffix == match.image.suffix.lower()
            if not any(match.evidence) or (written_suffix in IMAGE_SUFFIXES and not has_written_suffix):
                is_mask = not has_written_suffix and self._lookup.is_mask(match.image)
                if is_mask or _get_location(match.image) in shadowed_locations:
                    return False
            if annotation.is_sidecar:
                return not self._contradicts_sidecar_directory(annotation, match, match.evidence < required_evidence)
            return not self._contradicts_written_directory(annotation, match)

        return {annotation: match for annotation, match in group.items() if is_plausible(annotation, match)}

    def _contradicts_sidecar_directory(self, annotation: ImageAnnotation, match: ImageMatch, is_outlier: bool) -> bool:
        if match.evidence.is_written_path or match.evidence.convention_rank:
            return False
        source, target = (self._lookup.get_directory_info(path.parent) for path in (annotation.source, match.image))
        is_claimed = self._strongest_claims[match.image.parent] > match.evidence
        source_names, target_names = set(source.signature), set(target.signature)
        if source_names <= target_names or target_names <= source_names:  # such as flat labels for nested images
            return is_claimed and is_outlier
        have_different_splits = bool(source.split and target.split and source.split != target.split)
        return is_claimed or have_different_splits or source.signature in self._signatures

    def _contradicts_written_directory(self, annotation: ImageAnnotation, match: ImageMatch) -> bool:
        written_name = compute_signature(annotation.written_path.parent.parts)[-1:]
        actual_name = self._lookup.get_directory_info(match.image.parent).signature[-1:]
        if match.evidence.is_written_path or not written_name or not actual_name or written_name == actual_name:
            return False
        return written_name in self._directory_names or self._strongest_claims[match.image.parent] > match.evidence

    def _find_shadowed_locations(self, group: dict[ImageAnnotation, ImageMatch]) -> set[tuple[Path, str]]:
        """Return each (directory, suffix) that mostly duplicates the names of the group's images, as masks do."""
        images = {match.image for match in group.values()}
        stems = {normalize_file_name(image.stem) for image in images}
        return {
            location
            for location, match_count in Counter(map(_get_location, images)).items()
            if len(stems & self._stems_by_location[location]) >= 2 * match_count
        }


def _resolve_conflicts(matches: dict[ImageAnnotation, ImageMatch]) -> set[ImageAnnotation]:
    """Return the annotations whose image has no different annotation with stronger evidence."""

    def get_strength(annotation: ImageAnnotation) -> tuple[Evidence, bool, bool]:
        match = matches[annotation]
        name = annotation.source.stem if annotation.is_sidecar else annotation.written_path.stem
        has_stem = normalize_file_name(name) == normalize_file_name(match.image.stem)
        return match.evidence, has_stem, annotation.written_path.suffix.lower() == match.image.suffix.lower()

    annotations_by_image = defaultdict(list)
    for annotation, match in matches.items():
        annotations_by_image[match.image].append(annotation)
    accepted = set(matches)
    for rivals in annotations_by_image.values():
        if len(rivals) > 1:
            strongest = max(rivals, key=get_strength)
            for rival in rivals:
                is_repetition = not rival.is_sidecar and rival.objects == strongest.objects
                if get_strength(rival) < get_strength(strongest) and not is_repetition:
                    accepted.remove(rival)
    return accepted
