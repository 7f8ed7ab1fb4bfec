"""A frozen batch norm is a scale and a shift, so it folds into the convolution before it."""

from collections.abc import Mapping

from nets.builders.base import LayerSpec, Tensor


def fold_norm(weights: Mapping[str, Tensor], layer: LayerSpec, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the kernel and bias that compute `layer` and its batch norm together.

    Variables fold inside the graph, so they can train. If `weights` has no tensors of the norm, it is already folded.
    """
    kernel, bias = weights[f"{layer.name}/kernel"], weights[f"{layer.name}/bias"]
    if f"{layer.norm}/gamma" not in weights:
        return kernel, bias
    scale = weights[f"{layer.norm}/gamma"] / (weights[f"{layer.norm}/moving_variance"] + epsilon) ** 0.5
    return kernel * scale, (bias - weights[f"{layer.norm}/moving_mean"]) * scale + weights[f"{layer.norm}/beta"]


def fold_norms(weights: Mapping[str, Tensor], layers: Mapping[str, LayerSpec], epsilon: float) -> dict[str, Tensor]:
    """Return the folded kernel and bias of each of `layers`, by checkpoint name."""
    folded = {}
    for name, layer in layers.items():
        folded[f"{name}/kernel"], folded[f"{name}/bias"] = fold_norm(weights, layer, epsilon)
    return folded
