"""The result of evaluating one model, and its forms as text, JSON and CSV rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from utils.data.classes import normalize_class_name
from utils.evaluation.error_analysis import DetectionError, ErrorAnalysis
from utils.evaluation.metrics import (
    ClassMetrics,
    OperatingPoint,
    compute_map,
    compute_operating_point,
    find_best_operating_point,
)
from utils.tables import format_table

AP_PROTOCOL_NAMES = {"voc07": "11-point", "all_point": "all-point", "coco": "COCO"}
ERROR_COLUMNS = ("image", "type", "cause", "true_label", "predicted_label", "score", "iou", "x1", "y1", "x2", "y2")
MIN_REPORTED_F1_GAIN = 0.02


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationResult:
    """One model's scores on one split. AP is in percent; precision, recall and F1 are fractions at IoU 0.5."""

    model: str
    data: str
    split: str
    image_count: int
    excluded_training_count: int
    """The images of the split that were not scored because they were used in training."""
    included_training_count: int
    """The scored images that were used in training."""
    training_images_known: bool
    class_names: tuple[str, ...]
    """The model's."""
    class_metrics: dict[int, ClassMetrics]
    operating_point: OperatingPoint
    """At the predictor's confidence."""
    errors: ErrorAnalysis
    notes: tuple[str, ...]

    @property
    def map(self) -> float:
        """The all-point mAP."""
        return self.mean_ap["all_point"]

    @property
    def mean_ap(self) -> dict[str, float]:
        """The mAP by protocol: `voc07`, `all_point` and `coco`."""
        return {ap_protocol: compute_map(self.class_metrics, ap_protocol) for ap_protocol in AP_PROTOCOL_NAMES}

    @property
    def confidence(self) -> float:
        """The confidence of `precision`, `recall`, `f1` and `errors`."""
        return self.operating_point.confidence

    @property
    def precision(self) -> float:
        """Pooled over the classes."""
        return self.operating_point.precision

    @property
    def recall(self) -> float:
        """Pooled over the classes."""
        return self.operating_point.recall

    @property
    def f1(self) -> float:
        """Pooled over the classes."""
        return self.operating_point.f1

    @cached_property
    def best_operating_point(self) -> OperatingPoint:
        """The one confidence with the best pooled F1 on these images."""
        return find_best_operating_point(self.class_metrics)

    @cached_property
    def classes(self) -> dict[str, dict[str, float]]:
        """The scores of each class that has objects, by name.

        The keys are `objects`; the AP as `voc07`, `all_point` and `coco`; `precision` and `recall` at the predictor's
        confidence; and the class's best `f1`, with the `confidence` that gives it.
        """
        rows = {}
        for class_id, metrics in self.class_metrics.items():
            if metrics.object_count:
                current = compute_operating_point({class_id: metrics}, self.confidence)
                best = find_best_operating_point({class_id: metrics}, exact=True)
                rows[self.class_names[class_id]] = {
                    "objects": metrics.object_count,
                    **{ap_protocol: 100 * getattr(metrics, ap_protocol) for ap_protocol in AP_PROTOCOL_NAMES},
                    "precision": current.precision,
                    "recall": current.recall,
                    "f1": best.f1,
                    "confidence": best.confidence,
                }
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Return the content of scores.json."""
        return {
            "model": self.model,
            "data": self.data,
            "split": self.split,
            "images": self.image_count,
            "training_images_known": self.training_images_known,
            "excluded_training_images": self.excluded_training_count,
            "included_training_images": self.included_training_count,
            "mAP": self.mean_ap,
            **asdict(self.operating_point),
            "best_f1": asdict(self.best_operating_point),
            "false_negatives": _count_causes(self.errors.false_negatives),
            "false_positives": _count_causes(self.errors.false_positives),
            "classes": self.classes,
            "notes": list(self.notes),
        }

    def build_error_rows(self) -> list[Sequence[object]]:
        """Return `ERROR_COLUMNS`, and a row for each false negative and false positive."""
        rows: list[Sequence[object]] = [ERROR_COLUMNS]
        for error_type, errors in self._get_errors_by_type().items():
            for error in errors:
                labels = error.true_label, error.predicted_label
                measures = (None if value is None else round(value, 4) for value in (error.score, error.iou))
                box = (round(coordinate, 1) for coordinate in error.box.tolist())
                rows.append([str(error.sample.image), error_type, error.cause, *labels, *measures, *box])
        return rows

    def __repr__(self) -> str:
        lines = [f"{self.model} on {_format_selection(self)}", *self.notes, self._format_class_table()]
        lines.append(f"At {_format_operating_point(self.operating_point)}")
        for error_type, errors in self._get_errors_by_type().items():
            causes = ", ".join(f"{cause}: {count}" for cause, count in _count_causes(errors).items())
            lines.append(f"  {error_type}s: {len(errors)}" + (f" in total (by cause, {causes})" if errors else ""))
        if self.best_operating_point.f1 >= self.f1 + MIN_REPORTED_F1_GAIN:
            lines.append(f"F1 is higher at {_format_operating_point(self.best_operating_point)}")
        return "\n".join(lines)

    def _get_errors_by_type(self) -> dict[str, list[DetectionError]]:
        return {"false negative": self.errors.false_negatives, "false positive": self.errors.false_positives}

    def _format_class_table(self) -> str:
        header = ["AP", "objects", *AP_PROTOCOL_NAMES.values(), "precision", "recall", "best F1", "at confidence"]
        rows: list[Sequence[object]] = [header]
        for name, scores in self.classes.items():
            percentages = (f"{scores[key]:.1f}" for key in AP_PROTOCOL_NAMES)
            fractions = (f"{scores[key]:.2f}" for key in ("precision", "recall", "f1", "confidence"))
            rows.append([name, scores["objects"], *percentages, *fractions])
        object_count = sum(metrics.object_count for metrics in self.class_metrics.values())
        rows.append(["mAP", object_count, *(f"{value:.1f}" for value in self.mean_ap.values()), "", "", "", ""])
        return format_table(rows)


def build_comparison_rows(results: Sequence[EvaluationResult]) -> list[Sequence[object]]:
    """Return a table with a column for each model, and a row for each overall score and each class's AP."""
    rows: list[Sequence[object]] = [["model", *(result.model for result in results)]]
    for ap_protocol, name in AP_PROTOCOL_NAMES.items():
        rows.append([f"mAP, {name}", *(f"{result.mean_ap[ap_protocol]:.1f}" for result in results)])
    for name in ("confidence", "precision", "recall", "F1"):
        rows.append([name, *(f"{getattr(result, name.lower()):.2f}" for result in results)])
    rows.append(["classes scored", *(len(result.classes) for result in results)])
    # Models may spell a class differently.
    ap_by_class: dict[str, tuple[str, list[str]]] = {}
    for index, result in enumerate(results):
        for name, scores in result.classes.items():
            _, cells = ap_by_class.setdefault(normalize_class_name(name), (name, [""] * len(results)))
            if cells[index]:  # one model's classes that differ only by case or spaces
                _, cells = ap_by_class.setdefault(f" {name}", (name, [""] * len(results)))
            cells[index] = f"{scores['all_point']:.1f}"
    return rows + [[f"AP, {name}", *cells] for name, cells in ap_by_class.values()]


def format_comparison(results: Sequence[EvaluationResult]) -> str:
    """Return the table of several models that were scored on the same images, with their notes."""
    notes = dict.fromkeys(note for result in results for note in result.notes)
    return "\n".join([_format_selection(results[0]), *notes, format_table(build_comparison_rows(results))])


def _count_causes(errors: Sequence[DetectionError]) -> dict[str, int]:
    return dict(Counter(error.cause for error in errors).most_common())


def _format_selection(result: EvaluationResult) -> str:
    text = f"{result.data}, {result.split}: {result.image_count} image{'' if result.image_count == 1 else 's'}"
    if result.excluded_training_count:
        text += f" ({result.excluded_training_count} more left out because they were used in training)"
    if result.included_training_count:
        text += f" ({result.included_training_count} of them were used in training, so the scores are optimistic)"
    return text


def _format_operating_point(point: OperatingPoint) -> str:
    scores = f"precision {point.precision:.2f}, recall {point.recall:.2f}, F1 {point.f1:.2f}"
    return f"confidence {point.confidence:g}: {scores}"
