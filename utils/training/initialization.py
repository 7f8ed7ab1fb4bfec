"""The checkpoint that a run starts from: its settings, and the weights that it can keep."""

from dataclasses import dataclass, replace

import numpy as np

from config import Config
from nets.builders.base import Role
from nets.builders.shape_inference import infer_model_shapes
from nets.geometry import get_anchor_shapes
from utils.data.classes import normalize_class_name
from utils.data.dataset import Dataset
from utils.errors import UserError
from utils.presets import PRESETS, WEIGHT_BOUND
from utils.settings import Settings, create_config, replace_config
from utils.training.adaptation import adapt_config_to_dataset, choose_crop_size
from utils.weights.backbones import download_backbone, get_backbone_architecture
from utils.weights.checkpoint import Checkpoint, Weights
from utils.weights.load import BUNDLED_MODELS, load_checkpoint, resolve_model_path

# The mean of all classes is confidently background. Unscaled, its first gradients would slow Adam for 100 steps.
NEW_CLASS_LOGIT_SCALE = 0.2


@dataclass(frozen=True)
class Initialization:
    checkpoint: Checkpoint
    frozen_class_ids: tuple[int, ...]
    """The classes that the initial model knows and the data has no labels for. Their outputs must not change."""
    notes: list[str]
    """Each automatic choice, for the user."""
    crop_size: int | None
    """The setting, else the automatic choice."""


def choose_initial_model(settings: Settings, has_gpu: bool) -> str:
    """Return the `model` of a run that names neither a model nor a backbone."""
    if settings.explicit & {"architecture", "rpn_stride"}:
        architecture = settings.network.architecture
        if architecture not in BUNDLED_MODELS:
            raise UserError(f"setting architecture: {architecture} has no bundled weights; give --backbone or --model")
        return architecture
    return "c4" if has_gpu or settings.preset else "fpn"


def build_initial_checkpoint(dataset: Dataset, settings: Settings, has_gpu: bool) -> Initialization:
    """Load the weights of `model` or `backbone`, and adapt them, their `Config` and the crops to the dataset."""
    train = settings.train
    if train.backbone and train.model:
        raise UserError("--model and --backbone both give the initial weights; give one")
    frozen_class_ids: tuple[int, ...] = ()
    if train.backbone:
        config, weights = _load_backbone(train.backbone, settings)
        config, notes = adapt_config_to_dataset(config, dataset, settings, fit_input_size=False)
        checkpoint = Checkpoint(config, dataset.classes, weights, trained_images=frozenset())
    else:
        checkpoint, frozen_class_ids, notes = _adapt_model(dataset, settings, has_gpu)

    crop_size = train.crop_size
    if not (crop_size or settings.preset):
        crop_size = choose_crop_size(dataset.splits["train"], checkpoint.config)
        if crop_size:
            notes.append(f"The objects are small, so training sees crops around them: --crop-size {crop_size}.")
    return Initialization(checkpoint, frozen_class_ids, notes, crop_size)


def _adapt_model(dataset: Dataset, settings: Settings, has_gpu: bool) -> tuple[Checkpoint, tuple[int, ...], list[str]]:
    """Return the initial model with the dataset's classes, its frozen class ids, and the notes."""
    train, notes = settings.train, []
    model = train.model or choose_initial_model(settings, has_gpu)
    if not train.model:
        alternative = "fpn is several times faster" if model == "c4" else "c4 is the classic, slower network"
        notes.append(f"Starting from the bundled {model} model. --model {alternative}.")
    classes = dataset.classes if train.classes else None
    source = load_checkpoint(resolve_model_path(model), settings, classes, allow_unnamed=True)
    config = _inherit_config(source.config, settings)

    source_ids = {normalize_class_name(name): index for index, name in enumerate(source.classes)}
    class_map = [source_ids.get(normalize_class_name(name)) for name in dataset.classes]
    known_ids = [class_id for class_id, source_id in enumerate(class_map) if source_id is not None]
    object_counts = dataset.count_objects("train")
    frozen_class_ids = tuple(class_id for class_id in known_ids if not object_counts[class_id])
    if known_ids:
        notes.append(f"The initial model already knows: {', '.join(dataset.classes[i] for i in known_ids)}")
    if frozen_class_ids:
        notes.append(
            f"{len(frozen_class_ids)} of those classes have no training objects. To preserve them, only the other "
            "classes' output weights train. For the best accuracy on the others, remove them from --classes."
        )
    else:
        is_bundled = model in BUNDLED_MODELS and not settings.preset
        config, adaptation_notes = adapt_config_to_dataset(config, dataset, settings, fit_input_size=is_bundled)
        notes += adaptation_notes
    weights = _remap_weights(source, config, class_map)
    return replace(source, config=config, classes=dataset.classes, weights=weights), frozen_class_ids, notes


def _load_backbone(name: str, settings: Settings) -> tuple[Config, Weights]:
    if name == "random":
        return settings.network, {}
    architecture = settings.network.architecture
    if "architecture" not in settings.explicit:
        architecture = get_backbone_architecture(name) or architecture
    config, weights = download_backbone(name, settings.apply_explicit(create_config(architecture)))
    return _inherit_config(config, settings), weights


def _inherit_config(source_config: Config, settings: Settings) -> Config:
    """Apply the preset and the explicit settings, except for those that the weights depend on."""
    for name in settings.explicit.intersection(WEIGHT_BOUND):
        expected, received = getattr(source_config, name), getattr(settings.network, name)
        if received != expected:
            raise UserError(f"setting {name}: the initial weights need {expected}, got {received}. See --backbone")
    preset = {name: value for name, value in PRESETS.get(settings.preset or "", {}).items() if name not in WEIGHT_BOUND}
    config = settings.apply_explicit(replace_config(source_config, **preset))
    head_shapes = [infer_model_shapes(item, 1).parts["roi_head"].weight_shapes for item in (source_config, config)]
    if head_shapes[0] != head_shapes[1]:
        raise UserError(
            f"setting pool_size: the initial weights need {source_config.pool_size}, got {config.pool_size}"
        )
    return config


def _remap_weights(source: Checkpoint, config: Config, class_map: list[int | None]) -> Weights:
    """Return the weights of `source` with the output layers rebuilt for the new anchors, classes and delta scales."""
    source_layers = infer_model_shapes(source.config, len(source.classes)).layers.values()
    weights = dict(source.weights)
    for source_layer, layer in zip(
        source_layers, infer_model_shapes(config, len(class_map)).layers.values(), strict=True
    ):
        for weight in ("kernel", "bias") if layer.is_output else ():
            values = weights.pop(f"{source_layer.name}/{weight}")
            if layer.role in (Role.OBJECTNESS, Role.ANCHOR_DELTAS):
                values = _remap_rpn_outputs(values, layer.role, source.config, config, is_bias=weight == "bias")
            else:
                values = _remap_class_outputs(values, layer.role, source.config, config, class_map)
            weights[f"{layer.name}/{weight}"] = values.astype(np.float32)
    return weights


def _remap_rpn_outputs(
    values: np.ndarray, role: Role, source_config: Config, config: Config, is_bias: bool
) -> np.ndarray:
    """Each anchor starts with the objectness of the most similar source anchor, and decodes to the same box."""
    source_shapes, shapes = np.log(get_anchor_shapes(source_config)), np.log(get_anchor_shapes(config))
    nearest_indices = np.abs(shapes[:, None] - source_shapes).sum(axis=2).argmin(axis=1)
    outputs = values.reshape(*values.shape[:-1], len(source_shapes), -1)[..., nearest_indices, :]
    if role is Role.ANCHOR_DELTAS:
        log_ratios = source_shapes[nearest_indices] - shapes
        deltas = outputs / source_config.rpn_regr_std
        center_deltas, log_scale_deltas = deltas[..., :2] * np.exp(log_ratios), deltas[..., 2:]
        if is_bias:
            log_scale_deltas = log_scale_deltas + log_ratios
        outputs = np.concatenate([center_deltas, log_scale_deltas], axis=-1) * config.rpn_regr_std
    elif config.objectness != source_config.objectness:
        outputs = outputs * np.array([-0.5, 0.5]) if config.objectness == "softmax" else np.diff(outputs)
    return outputs.reshape(*values.shape[:-1], -1)


def _remap_class_outputs(
    values: np.ndarray, role: Role, source_config: Config, config: Config, class_map: list[int | None]
) -> np.ndarray:
    """A known class keeps its outputs, and a new one starts as the mean of all classes."""
    if role is Role.CLASS_LOGITS:
        if all(source_id is None for source_id in class_map):
            values = values * NEW_CLASS_LOGIT_SCALE
        outputs, background = values[..., :-1, None], [values[..., -1:]]
    else:
        scales = np.divide(config.classifier_regr_std, source_config.classifier_regr_std)
        outputs, background = values.reshape(*values.shape[:-1], -1, 4) * scales, []
    columns = [outputs.mean(axis=-2) if source_id is None else outputs[..., source_id, :] for source_id in class_map]
    return np.concatenate([*columns, *background], axis=-1)
