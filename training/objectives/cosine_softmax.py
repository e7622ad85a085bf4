"""The cosine softmax with an additive margin (CosFace; Wang et al., 2018)."""

from torch import Tensor, nn

from cdpm.training import losses
from cdpm.training.objectives.base import Batch
from cdpm.training.objectives.whitening import compute_class_means
from cdpm.training.recipe import Loss

MARGIN_RAMP_FRACTION = 0.25


def cosine_softmax_loss(
    embeddings: Tensor, classifiers: Tensor, targets: Tensor, batch: Batch, loss: Loss
) -> Tensor:
    """Sum over K, for (N, K, D) `embeddings`, (K, C, D) `classifiers`, (N, 1, C) `targets`."""
    margins = loss.cosine_margin * targets
    if batch.stage_fraction is not None:
        margins = margins * (batch.stage_fraction / MARGIN_RAMP_FRACTION).clamp(max=1)
    similarity = losses.compute_cosines(embeddings.transpose(0, 1), classifiers).transpose(0, 1)
    logits = loss.cosine_scale * (similarity - margins)
    return losses.identity_loss(logits, targets, loss.label_smoothing, batch.class_mask)


def imprint_cosine_classifiers(classifiers: Tensor, embeddings: Tensor, labels: Tensor) -> None:
    """Set the (K, C, D) `classifiers` of the classes in `labels` to their mean directions."""
    unit_embeddings = nn.functional.normalize(embeddings, dim=2)
    means = compute_class_means(unit_embeddings, labels, classifiers.shape[1])
    classes = labels.unique()
    classifiers[:, classes] = nn.functional.normalize(means[classes], dim=2).transpose(0, 1)
