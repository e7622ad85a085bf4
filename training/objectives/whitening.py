"""Whitening, which is fitted after training and folded into a network's last layer."""

import torch
from torch import Tensor

from cdpm.training.models.layers import ConvBn


def compute_whitening(features: Tensor, fraction: float) -> Tensor:
    """Return a matrix that damps each direction with over `fraction` of the largest variances."""
    variances, axes = torch.linalg.eigh(features.T.cov())
    limit = fraction * variances[-5:].mean().clamp(min=1e-12)
    # Rotating back to the original axes equalises the outputs' ranges, which INT8 needs.
    matrix: Tensor = axes * (limit / (variances.relu() + limit)).sqrt() @ axes.T
    return matrix


def compute_principal_axes(features: Tensor, axis_count: int) -> Tensor:
    """Return the top (..., C, axis_count) principal directions of (..., N, C) `features`."""
    eigenvectors: Tensor = torch.linalg.eigh(features.mT @ features)[1]
    return eigenvectors[..., -axis_count:].contiguous()


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the mean of each class's rows of `features`, or zeros for a class without rows."""
    means = features.new_zeros(class_count, *features.shape[1:])
    index = labels.view(-1, *[1] * (features.ndim - 1)).expand_as(features)
    return means.scatter_reduce(0, index, features, "mean", include_self=False)


def compute_within_class_whitening(features: Tensor, labels: Tensor, fraction: float) -> Tensor:
    """For (N, parts, C) `features`, return each part's whitening of the within-class variance."""
    residuals = features - compute_class_means(features, labels, int(labels.max()) + 1)[labels]
    return torch.stack([compute_whitening(part, fraction) for part in residuals.unbind(1)])


@torch.no_grad()
def whiten_layer(layer: ConvBn, outputs: Tensor, labels: Tensor, fraction: float) -> None:
    """Damp the within-class variance of each group. `outputs` is (N, groups * width)."""
    groups = outputs.unflatten(1, (layer.conv.groups, -1))
    matrix = torch.block_diag(*compute_within_class_whitening(groups, labels, fraction))
    kernel, shift = layer.get_affine()
    layer.set_affine(matrix @ kernel, matrix @ shift, outputs @ matrix.T)
