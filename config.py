"""Every setting, with its default and its meaning. Edit the values here.

Each setting is also a flag of the same name (`nms_iou` is `--nms-iou`) and a key of a
`--config` TOML file. A flag overrides that file, and that file overrides this one.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=32, le=4096)]
Count = Annotated[int, Field(ge=1, le=100_000)]
DeltaScales = tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat]
Scales = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=16)]
Ratios = Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=1, max_length=16)]
_STRICT = ConfigDict(extra="forbid", validate_default=True, allow_inf_nan=False, use_attribute_docstrings=True)


@dataclass(frozen=True, config=_STRICT)
class PredictConfig:
    """How predict.py, evaluate.py, export.py and `FRCNN` use a trained model."""

    model: str | None = None
    """c4 or fpn (bundled), a checkpoint, a run directory, an upstream .h5 or .pth, or an export. None: c4."""
    classes: str | None = None
    """A file with one class name per line, for weights that record none."""
    encoding: str = "utf-8"
    """The encoding of that file, such as gbk."""
    confidence: UnitInterval | None = None
    """Keep the detections that score above this. None: the model's own, else 0.5."""
    nms_iou: UnitInterval | None = None
    """Of two boxes of a class with a higher IoU, drop the lower-scoring one. None: the model's own, else 0.3."""
    class_agnostic_nms: bool | None = None
    """Apply that NMS across classes, so that an object gets one label. None: the model's own."""
    min_size: Side | None = None
    """Resize images to this short side: smaller is faster. None: the model's own."""
    proposals: Count | None = None
    """Classify at most this many proposals in an image. None: the model's own."""
    objectness_threshold: UnitInterval | None = None
    """Classify only the proposals above this objectness, but at least 16. None: the model's own."""
    objectness_exponent: Annotated[float, Field(ge=0, le=4)] | None = None
    """Objectness rescoring: multiply scores by this power of the objectness. 0 is off. None: the model's own."""
    engine: Literal["auto", "onnx", "tensorflow"] = "auto"
    """What runs the network. auto: TensorFlow with a GPU, ONNX Runtime without."""
    exact: bool = False
    """Compute in float32 and classify every proposal: several times slower."""
    threads: PositiveInt | None = None
    """CPU threads. None: OMP_NUM_THREADS, else the cores that the process and its container may use."""
    only: tuple[str, ...] = ()
    """Report only these classes."""
    tile: Annotated[int, Field(ge=64)] | None = None
    """Also search overlapping tiles of this many pixels (800 for a bare --tile), to find small objects."""
    font: str | None = None
    """A font file for labels. None: a font that has the class names' characters."""


@dataclass(frozen=True, config=_STRICT)
class TrainConfig:
    """How train.py trains. The run resolves each None from the data and the device, and records the value."""

    data: str = "VOCdevkit"
    """The dataset: a directory of images and annotations, or an annotation file such as 2007_train.txt."""
    format: Literal["voc", "coco", "yolo", "lines", "labelme", "csv", "keras-frcnn", "cvat"] | None = None
    """Which annotations to read, when the directory holds more than one format."""
    classes: str | None = None
    """A file with one class name per line, which selects and orders the classes. None: the names in the data."""
    encoding: str = "utf-8"
    """The encoding of the dataset's text files and of the class file, such as gbk."""
    out: str | None = None
    """The run directory. None: a new one in runs/."""
    model: str | None = None
    """The initial weights: c4, fpn, a checkpoint, or an upstream .h5 or .pth. None: fpn on a CPU, c4 on a GPU."""
    backbone: str | None = None
    """Start from a bare backbone instead: a Hugging Face name, such as facebook/detr-resnet-50, or random."""

    max_minutes: PositiveFloat | None = None
    """Fit the whole run, with its schedule, into this time."""
    epochs: PositiveFloat | None = None
    """Fit the schedule into this many epochs. With neither limit, train until validation stops improving."""
    rpn_epochs: Annotated[float, Field(ge=0)] | None = None
    """Before those, the RPN trains alone for this many; at most a fifth of `max_minutes`. None: 4 for c4 on a CPU."""
    coarse_until: UnitInterval | None = None
    """Until this fraction of the schedule, c4 pools 8x8 crops and fpn sees smaller images. None: 0.65 for c4 on CPU."""
    patience: PositiveInt = 3
    """With no limit, start the next phase after this many validations without a gain."""
    unfreeze_at: UnitInterval | None = None
    """The fraction of the schedule after which the backbone trains too; 1 is never. None: by device and time."""

    optimizer: Literal["adam", "soap", "sgd"] | None = None
    """Adam, SOAP (preconditioned Adam), or SGD with momentum 0.9. None: soap on a CPU, adam on a GPU."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. None: 1e-4 (adam), 3e-4 (soap) or 2e-3 (sgd) at a batch of 2; more for larger ones."""
    lr_schedule: Literal["cos", "step"] = "cos"
    """How the learning rate decays after its warm-up."""
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Decoupled weight decay of the kernels, as in AdamW."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Images per step, over all devices; rounded up to a multiple of their number. None: 2 or 4, or 8 per GPU."""
    mixed_precision: bool | None = None
    """Run the convolutions in bfloat16. None: on a CPU or GPU that has instructions for it."""
    threads: PositiveInt | None = None
    """CPU threads. None: OMP_NUM_THREADS, else the cores that the process and its container may use."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the new weights, the validation split, the order of images and all sampling."""

    flip: bool = False
    """Mirror half of the training views. Only for classes that are the same in a mirror."""
    scale_jitter: Annotated[float, Field(ge=0, le=0.5)] | None = None
    """Resize training views by up to this fraction. None: 0.3 with 3+ cached views or unfrozen, else 0.2."""
    colour_jitter: Annotated[float, Field(ge=0, le=0.9)] = 0.2
    """Change their brightness, contrast and saturation by up to this fraction."""
    mosaic: UnitInterval | None = None
    """The probability that a view is a mosaic of four images. None: 0.5 with 3+ cached views or unfrozen, else 0."""
    crop_size: Side | None = None
    """Crop training views to at most this side, around an object. None: only for small objects in a large input."""
    int8_features: bool | None = None
    """Run a frozen backbone in int8, and cache its features. None: without a GPU."""
    cached_views: PositiveInt | None = None
    """Views of each image in that cache. The first is the plain image. None: by the expected number of epochs."""
    cache_dir: str | None = None
    """Keep the cache here, for other runs to use. None: in the run directory, until the run ends."""
    cache_share: UnitInterval = 0.25
    """The largest fraction of the free disk that it may take. Features that do not fit are computed again."""

    val_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The fraction of images to hold out, when the data has no validation split."""
    merge_val: bool = False
    """Pool the data's train and val splits, and hold out `val_share` of the pool."""
    fit_anchors: bool = True
    """Fit the anchors to the data, when the model's own cover it badly."""


@dataclass(frozen=True, config=_STRICT)
class Config:
    """The network. A checkpoint keeps its own copy, so an edit here only affects new training runs.

    These are the values of the c4 architecture. A run takes those that you edit, and the rest from its initial model.
    """

    architecture: str = "c4"
    """c4 (ResNet50, with stage 5 on each RoI), fpn (ResNet50 with a feature pyramid: far faster) or vgg16."""

    min_size: Side = 600
    """Images are resized so that their short side has this many pixels..."""
    max_size: Side = 1200
    """...unless their long side would then exceed this."""

    anchor_box_scales: Scales = (128, 256, 512)
    """Anchor sizes, in pixels of the resized image."""
    anchor_box_ratios: Ratios = ((1, 1), (1, 2), (2, 1))
    """Anchor shapes, as (width, height) multiples of each size."""
    anchor_offset: UnitInterval = 0.5
    """Where in its cell an anchor is centered."""
    clip_anchors: bool = True
    """Clip anchors to the image before deltas are applied to them."""
    rpn_stride: PositiveInt = 16
    """Pixels per cell of the feature map. The architecture fixes it: 16, or 8 for fpn."""
    objectness: Literal["sigmoid", "softmax"] = "sigmoid"
    """One output per anchor, or a (background, object) pair."""
    rpn_regr_std: DeltaScales = (4, 4, 4, 4)
    """The RPN's (dx, dy, dw, dh) outputs are divided by these."""

    pre_nms_proposals: Count = 3000
    """How many of the highest-scoring anchors enter the RPN's NMS."""
    proposals: Count = 300
    """How many leave it, at most. Of those, a trained model classifies the ones above its objectness threshold."""
    train_pre_nms_proposals: Count = 3000
    """`pre_nms_proposals` in training."""
    train_proposals: Count = 200
    """`proposals` in training."""
    rpn_nms_iou: UnitInterval = 0.6
    """The IoU at which that NMS drops a proposal."""
    min_proposal_size: NonNegativeInt = 0
    """Drop proposals with a shorter side, in pixels."""

    num_rois: Annotated[int, Field(ge=2, le=1024)] = 32
    """Training samples up to this many RoIs from an image."""
    roi_pooling: Literal["aligned", "bilinear", "max"] = "aligned"
    """bilinear stretches the feature map over the image; aligned puts cell i at pixel i * `rpn_stride`."""
    pool_size: Annotated[int, Field(ge=2, le=28)] = 14
    """The side of each RoI's crop, in samples."""
    classifier_regr_std: DeltaScales = (8, 8, 4, 4)
    """The classifier's (dx, dy, dw, dh) outputs are divided by these."""

    target_assignment: Literal["iou_aware", "paper"] = "iou_aware"
    """Training targets from the IoU of predicted boxes, or the paper's binary labels and uniform sampling."""
    box_loss: Literal["smooth_l1", "giou"] = "smooth_l1"
    """The regression loss of both stages."""

    # The heuristics of iou_aware. target_assignment = "paper" ignores them.
    max_positive_weight: Annotated[float, Field(ge=1, le=100)] = 4.0
    """An object that matches few anchors gives each up to this weight in the objectness loss. 1 is off."""
    focal_gamma: Annotated[float, Field(ge=0, le=5)] = 1.0
    """Focal loss: weight the objectness loss by this power of the error. 0 is off."""
    add_gt_as_proposals: bool = True
    """The ground-truth boxes may be sampled as RoIs, as in the paper's training."""
    rank_sampling: bool = True
    """Importance sampling of RoIs: prefer high-ranking proposals, and isolated ones. Off: uniform."""
    soft_roi_labels: bool = True
    """A RoI's target moves gradually from background to its class as its IoU rises. Off: at IoU 0.5."""
    class_agnostic_box_loss: UnitInterval = 0.5
    """The fraction of the classifier's box loss that trains the regressors of all classes. 0 is off."""

    every_class: bool = True
    """Each RoI yields a candidate for every class above the confidence, and not only for its best."""
    class_agnostic_nms: bool = False
    """The final NMS compares boxes of all classes. A run turns it on if that raises F1 on validation."""
    box_voting: bool = True
    """Move each final box to the weighted mean of its duplicates."""
    low_support_penalty: UnitInterval = 0.3
    """With box voting, the fraction of its score that a box loses when it has no duplicate. 0 is off."""
    soft_nms_sigma: Annotated[float, Field(ge=0)] = 0.5
    """Gaussian Soft-NMS: a score decays by exp(-IoU^2 / sigma) with a higher-scoring box of its class. 0 is off."""

    # Pretrained weights assume the rest, so they bring their own values.
    stride_on: Literal["1x1", "3x3"] = "3x3"
    """Which convolution of a conv_block halves the map."""
    stem_pool: Literal["same", "padded", "ceil"] = "padded"
    """The padding of the stem's max pool: as in Keras, by 1, or PyTorch's ceil mode."""
    norm_epsilon: PositiveFloat = 1e-5
    """The batch norms' epsilon."""
    pixel_mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    """Subtracted from the 0..255 RGB pixels."""
    base_filters: Annotated[int, Field(ge=1, le=128)] = 64
    """The stem's width, of which every other is a multiple. ResNet50 and VGG16 have 64."""
