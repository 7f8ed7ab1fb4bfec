"""The operations that every network is defined in. Each builder interprets them in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

Tensor = Any
# Zeros before and after a map. They never change a maximum, because the map is the output of a ReLU.
POOL_PADDING = {"padded": (1, 1), "ceil": (0, 1), "valid": (0, 0)}


class ParameterGroup(StrEnum):
    """Decides when a layer trains, and at which multiple of the learning rate."""

    STEM = auto()
    """The backbone's first stages, which stay frozen if they are pretrained."""
    BACKBONE = auto()
    NECK = auto()
    RPN = auto()
    RPN_OUTPUT = auto()
    ROI_BACKBONE = auto()
    """Pretrained layers that run on each RoI, such as ResNet's stage 5."""
    ROI_HEAD = auto()
    ROI_OUTPUT = auto()


BACKBONE_GROUPS = frozenset({ParameterGroup.STEM, ParameterGroup.BACKBONE})


class Role(StrEnum):
    """Decides a layer's initializer and precision, and how its outputs map to new anchors or classes."""

    INPUT = auto()
    """Reads the pixels."""
    HIDDEN = auto()
    RESIDUAL = auto()
    """Ends a residual branch."""
    OBJECTNESS = auto()
    ANCHOR_DELTAS = auto()
    CLASS_LOGITS = auto()
    CLASS_DELTAS = auto()


@dataclass(frozen=True)
class LayerSpec:
    """A convolution or dense layer. `norm` names its frozen batch norm, or is empty."""

    name: str
    group: ParameterGroup
    role: Role
    filters: int
    relu: bool
    kernel_size: int = 1
    stride: int = 1
    norm: str = ""

    @property
    def is_output(self) -> bool:
        """Output layers stay in float32: box coordinates need more digits than bfloat16 or int8 have."""
        return self.role not in (Role.INPUT, Role.HIDDEN, Role.RESIDUAL)


class GraphBuilder(ABC):
    """Records a `LayerSpec` for each layer with weights, in `layers`, and leaves the computation to a subclass."""

    def __init__(self) -> None:
        self.layers: dict[str, LayerSpec] = {}
        self._group: ParameterGroup | None = None

    @contextmanager
    def use_group(self, group: ParameterGroup) -> Iterator[None]:
        """Assign the layers that are built inside the block to `group`."""
        previous, self._group = self._group, group
        try:
            yield
        finally:
            self._group = previous

    def _record_layer(self, name: str, *fields: Any) -> LayerSpec:
        if self._group is None:
            raise ValueError(f"layer {name!r} has no parameter group; build it inside `with builder.use_group(...)`")
        self.layers[name] = LayerSpec(name, self._group, *fields)
        return self.layers[name]

    def conv(
        self,
        x: Tensor,
        name: str,
        filters: int,
        kernel_size: int = 1,
        stride: int = 1,
        norm: str = "",
        relu: bool = True,
        role: Role = Role.HIDDEN,
    ) -> Tensor:
        """A convolution padded by `kernel_size // 2`, then the frozen batch norm named `norm`, then a ReLU."""
        return self._apply_conv(x, self._record_layer(name, role, filters, relu, kernel_size, stride, norm))

    def dense(self, x: Tensor, name: str, units: int, relu: bool = True, role: Role = Role.HIDDEN) -> Tensor:
        """A fully connected layer on each RoI's vector, then a ReLU."""
        return self._apply_dense(x, self._record_layer(name, role, units, relu))

    @abstractmethod
    def _apply_conv(self, x: Tensor, layer: LayerSpec) -> Tensor: ...

    @abstractmethod
    def _apply_dense(self, x: Tensor, layer: LayerSpec) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, shortcut: Tensor, name: str, relu: bool = True) -> Tensor:
        """The sum of two maps, then a ReLU."""

    @abstractmethod
    def max_pool(self, x: Tensor, source: str, kernel_size: int, padding_mode: str) -> Tensor:
        """Halve the output of the layer `source`. `padding_mode` is "same" or a key of POOL_PADDING."""

    @abstractmethod
    def upsample(self, x: Tensor, source: str, reference: Tensor) -> Tensor:
        """Double the output of the layer `source` by repetition, and crop it to the size of `reference`."""

    @abstractmethod
    def average_pool(self, x: Tensor) -> Tensor:
        """Average each RoI's (h, w, C) map to (C,)."""

    @abstractmethod
    def flatten(self, crops: Tensor) -> Tensor:
        """Flatten each RoI's crop by row, then column, then channel."""
