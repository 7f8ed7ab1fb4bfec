"""Resolves every automatic training setting once, from the data, the model and the devices."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from config import Config, TrainConfig
from nets.builders.base import BACKBONE_GROUPS, ParameterGroup
from nets.builders.shape_inference import infer_model_shapes
from nets.geometry import MIN_SIDE
from nets.objective import COARSE_POOL_SIZE
from utils.errors import UserError
from utils.training.augmentation import Augmentation
from utils.training.distributed import DistributedContext

CPU_BATCH_SIZE, GPU_BATCH_SIZE = 2, 8
SOAP_BATCH_SIZE = 4  # its update costs about as much as one image
MIN_ROI_BACKBONE_SOAP_BATCH_SIZE = 8  # preconditioning c4's stage 5 costs as much again
BASE_LEARNING_RATES = {"adam": 1e-4, "soap": 3e-4, "sgd": 2e-3}  # at CPU_BATCH_SIZE
MAX_ADAM_BATCH_FACTOR = 2
# Layers that start at random have further to go than pretrained ones.
LEARNING_RATE_MULTIPLIERS = {
    ParameterGroup.BACKBONE: 0.3,
    ParameterGroup.NECK: 5.0,
    ParameterGroup.RPN: 5.0,
    ParameterGroup.RPN_OUTPUT: 10.0,
    ParameterGroup.ROI_BACKBONE: 0.5,
    ParameterGroup.ROI_HEAD: 5.0,
    ParameterGroup.ROI_OUTPUT: 10.0,
}
GPU_UNFREEZE_AT, CPU_UNFREEZE_AT = 0.05, 0.5
MIN_CPU_MINUTES_TO_UNFREEZE = 45  # in less time, more images beat more trainable layers
RPN_EPOCHS, COARSE_UNTIL = 4.0, 0.65  # for a convolutional RoI head on a CPU, where it is most of a step's cost
COARSE_IMAGE_SCALE = 2 / 3
# A run of few epochs underfits, so it gets light augmentation.
LIGHT_SCALE_JITTER, FULL_SCALE_JITTER, FULL_MOSAIC_PROBABILITY = 0.2, 0.3, 0.5
MIN_VIEWS_FOR_FULL_AUGMENTATION = 3
# A view's features cost about one step, so each should be reused for a few epochs.
EPOCHS_PER_VIEW, MAX_CACHED_VIEWS = 3, 16
CPU_MULTIPLY_ADDS_PER_MINUTE = 2e12


@dataclass(frozen=True)
class TrainingPlan:
    """The values that a run uses. `settings` has the same ones, for settings.toml.

    `unfreeze_at` and `cached_views` stay automatic there, so that they follow a budget that `--resume` extends.
    """

    settings: TrainConfig
    optimizer: str
    batch_size: int
    dtype: str
    learning_rate: float
    learning_rate_multipliers: dict[ParameterGroup, float]
    """Only these groups ever train."""
    preconditioned_groups: frozenset[ParameterGroup]
    """SOAP rotates the kernels of these groups, and leaves the others to Adam."""
    rpn_epochs: float
    coarse_until: float
    coarse_pooling: bool
    """Whether coarse steps pool smaller crops. If not, they see smaller images."""
    has_costly_head: bool
    """Whether the RoI head is most of the cost of a step, and of a validation."""
    unfreeze_at: float
    int8_features: bool
    cached_views: int
    frozen_class_ids: tuple[int, ...] = ()

    def build_augmentation(self, config: Config, frozen: bool, coarse: bool = False) -> Augmentation:
        if coarse and not self.coarse_pooling:
            min_size, max_size = (
                max(round(side * COARSE_IMAGE_SCALE), MIN_SIDE) for side in (config.min_size, config.max_size)
            )
            config = replace(config, min_size=min_size, max_size=max_size)
        settings = self.settings
        is_full = not frozen or self.cached_views >= MIN_VIEWS_FOR_FULL_AUGMENTATION
        scale_jitter = _resolve(settings.scale_jitter, FULL_SCALE_JITTER if is_full else LIGHT_SCALE_JITTER)
        mosaic = _resolve(settings.mosaic, FULL_MOSAIC_PROBABILITY if is_full else 0.0)
        return Augmentation(
            config, settings.seed, settings.flip, scale_jitter, settings.colour_jitter, mosaic, settings.crop_size
        )


def _resolve[T](value: T | None, automatic_value: T) -> T:
    return automatic_value if value is None else value


def _choose_optimizer(
    settings: TrainConfig, has_gpu: bool, frozen_class_ids: tuple[int, ...]
) -> Literal["adam", "soap", "sgd"]:
    """SOAP suits a CPU's few steps. Its rotation mixes a layer's outputs, so it cannot keep some frozen."""
    if settings.optimizer == "soap" and frozen_class_ids:
        raise UserError("setting optimizer: expected adam or sgd when known classes have no training objects, got soap")
    return settings.optimizer or ("adam" if has_gpu or frozen_class_ids else "soap")


def _choose_unfreeze_at(settings: TrainConfig, has_gpu: bool) -> float:
    if settings.backbone == "random":
        return 0.0
    if has_gpu:
        return GPU_UNFREEZE_AT
    minutes = settings.max_minutes or (0 if settings.epochs else math.inf)
    return CPU_UNFREEZE_AT if minutes >= MIN_CPU_MINUTES_TO_UNFREEZE else 1.0


def _choose_view_count(settings: TrainConfig, config: Config, image_count: int) -> int:
    """Estimate the epochs from the arithmetic, and not from a timing, so that the choice is reproducible."""
    side = settings.crop_size or config.min_size
    costs = {
        name: part.multiply_adds for name, part in infer_model_shapes(config, 1, (side, side * 4 // 3)).parts.items()
    }
    image_cost = 3 * (costs["neck"] + config.num_rois * costs["roi_head"]) + costs["rpn"]
    image_cost += costs["backbone"] // (2 * EPOCHS_PER_VIEW)  # int8 is twice as fast
    affordable_epochs = (settings.max_minutes or math.inf) * CPU_MULTIPLY_ADDS_PER_MINUTE / (image_cost * image_count)
    epochs = min(settings.epochs or math.inf, affordable_epochs, EPOCHS_PER_VIEW * MAX_CACHED_VIEWS)
    return max(round(epochs / EPOCHS_PER_VIEW), 1)


def resolve_plan(
    settings: TrainConfig,
    config: Config,
    image_count: int,
    context: DistributedContext,
    frozen_class_ids: tuple[int, ...] = (),
) -> TrainingPlan:
    """Fill in each None of `settings`, for the network of `config` on `image_count` training images.

    Args:
        frozen_class_ids: classes whose outputs must not change, so that only the other classes' outputs train.
    """
    has_gpu, replica_count = context.has_gpu, context.replica_count
    optimizer = _choose_optimizer(settings, has_gpu, frozen_class_ids)
    cpu_batch_size = SOAP_BATCH_SIZE if optimizer == "soap" else CPU_BATCH_SIZE
    batch_size = _resolve(settings.batch_size, GPU_BATCH_SIZE * replica_count if has_gpu else cpu_batch_size)
    batch_size = math.ceil(batch_size / replica_count) * replica_count
    batch_factor = batch_size / CPU_BATCH_SIZE
    if optimizer != "sgd":
        batch_factor = min(math.sqrt(batch_factor), MAX_ADAM_BATCH_FACTOR)
    learning_rate = _resolve(settings.learning_rate, BASE_LEARNING_RATES[optimizer] * batch_factor)

    unfreeze_at = 1.0 if frozen_class_ids else _resolve(settings.unfreeze_at, _choose_unfreeze_at(settings, has_gpu))
    multipliers = dict(LEARNING_RATE_MULTIPLIERS)
    if settings.backbone == "random":
        multipliers |= dict.fromkeys(BACKBONE_GROUPS, 1.0)
    if unfreeze_at == 1:
        multipliers = {group: value for group, value in multipliers.items() if group not in BACKBONE_GROUPS}
    if frozen_class_ids:
        multipliers = {ParameterGroup.ROI_OUTPUT: multipliers[ParameterGroup.ROI_OUTPUT]}
    preconditioned_groups = frozenset(multipliers) - BACKBONE_GROUPS
    if batch_size < MIN_ROI_BACKBONE_SOAP_BATCH_SIZE:
        preconditioned_groups -= {ParameterGroup.ROI_BACKBONE}

    # A convolutional head ends in a global pool, so it takes crops of any size. A dense head does not.
    coarse_shapes = infer_model_shapes(replace(config, pool_size=COARSE_POOL_SIZE), 1).weight_shapes
    coarse_pooling = (
        config.pool_size > COARSE_POOL_SIZE and coarse_shapes == infer_model_shapes(config, 1).weight_shapes
    )
    has_costly_head = coarse_pooling and not has_gpu and not frozen_class_ids
    rpn_epochs = _resolve(settings.rpn_epochs, RPN_EPOCHS if has_costly_head else 0.0)
    if settings.backbone == "random" or frozen_class_ids:
        rpn_epochs = 0.0
    coarse_until = _resolve(settings.coarse_until, COARSE_UNTIL if has_costly_head else 0.0)

    mixed_precision = _resolve(settings.mixed_precision, context.has_bfloat16)
    int8_features = _resolve(settings.int8_features, not has_gpu)
    cached_views = _resolve(settings.cached_views, _choose_view_count(settings, config, image_count))
    resolved_settings = replace(
        settings,
        optimizer=optimizer,
        batch_size=batch_size,
        learning_rate=learning_rate,
        rpn_epochs=rpn_epochs,
        coarse_until=coarse_until,
    )
    return TrainingPlan(
        settings=resolved_settings,
        optimizer=optimizer,
        batch_size=batch_size,
        dtype="bfloat16" if mixed_precision else "float32",
        learning_rate=learning_rate,
        learning_rate_multipliers=multipliers,
        preconditioned_groups=preconditioned_groups,
        rpn_epochs=rpn_epochs,
        coarse_until=coarse_until,
        coarse_pooling=coarse_pooling,
        has_costly_head=has_costly_head,
        unfreeze_at=unfreeze_at,
        int8_features=int8_features,
        cached_views=cached_views,
        frozen_class_ids=frozen_class_ids,
    )
