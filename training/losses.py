"""The targets and losses of both papers, and of distillation.

Equation numbers are CDPM's. Heights are in rows of the feature map. N is the batch size, K the
part count, R the window count and C the class count.
"""

import torch
from torch import Tensor, nn

from cdpm.runtime.selection import Selection, partition_uniformly

MASKED_LOGIT = -1e4
"""Finite, so that a fully masked row gives no NaN."""
DISTILLATION_WEIGHT = 25
"""Brings the cosine distance to a teacher to the magnitude of the identity losses."""
RANKING_TEMPERATURE = 0.06


def compute_part_spans(boundaries: Tensor, geometry: Selection) -> Tensor:
    """Eq. 4: (N, 2) boundaries in [0, 1], to each part's top and bottom row, (N, K, 2)."""
    boundary_rows = boundaries * geometry.rows
    return partition_uniformly(boundary_rows[:, :1], boundary_rows[:, 1:], geometry.parts, torch)


def compute_window_labels(spans: Tensor, geometry: Selection) -> Tensor:
    """Eq. 5: the fraction of each window in each part, then in the background: (N, K + 1, R)."""
    tops = torch.arange(geometry.positions, device=spans.device)
    overlap = spans[..., 1:].minimum(tops + geometry.window) - spans[..., :1].maximum(tops)
    fractions = overlap.relu() / geometry.window
    return torch.cat([fractions, (1 - fractions.sum(1, keepdim=True)).relu()], 1)


def compute_window_offsets(spans: Tensor, geometry: Selection) -> Tensor:
    """Each part's centre minus each window's, in window heights: (N, K, R)."""
    centers = torch.arange(geometry.positions, device=spans.device) + geometry.window / 2
    return (spans.mean(2, keepdim=True) - centers) / geometry.window


def classification_loss(logits: Tensor, labels: Tensor, valid_mask: Tensor) -> Tensor:
    """Eq. 3, for (N, K + 1, R) logits and soft labels, over the crops in the (N,) `valid_mask`."""
    losses = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return (losses.sum(1).mean(1) * valid_mask).sum() / valid_mask.sum().clamp(min=1)


def regression_loss(predicted_offsets: Tensor, offsets: Tensor, valid_mask: Tensor) -> Tensor:
    """Eq. 6, summed over the parts, for (N, K, R) offsets, over the crops in `valid_mask`."""
    is_near = (offsets.abs() < 1) & valid_mask[:, None, None]
    errors = ((offsets - predicted_offsets).square() * is_near).sum((0, 2))
    return (errors / (2 * is_near.sum((0, 2)).clamp(min=1))).sum()


def identity_loss(
    logits: Tensor, targets: Tensor, smoothing: float = 0.0, class_mask: Tensor | None = None
) -> Tensor:
    """Eq. 1 and 2, for (N, K, C) logits. The softmax covers the classes in the (N, C) `class_mask`.

    `targets` is (N,) labels or (N, K, C) probabilities. A part's loss scales with their sum.
    """
    logits = logits.float()
    targets = encode_one_hot(targets, logits.shape[2]) if targets.ndim == 1 else targets
    mask = torch.ones_like(logits[:, :1], dtype=torch.bool)
    mask = mask if class_mask is None else class_mask[:, None]
    targets = targets * mask
    uniform_targets = targets.sum(2, keepdim=True) * mask / mask.sum(2, keepdim=True).clamp(min=1)
    log_probabilities = logits.masked_fill(~mask, MASKED_LOGIT).log_softmax(2)
    return -(targets.lerp(uniform_targets, smoothing) * log_probabilities).sum((1, 2)).mean()


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """(N,) labels to (N, 1, C) floats."""
    return (labels[:, None, None] == torch.arange(class_count, device=labels.device)).float()


def triplet_loss(
    embeddings: Tensor, labels: Tensor, margin: float, pair_mask: Tensor | None = None
) -> Tensor:
    """Eq. 10: the batch-hard hinge, averaged over the triplets that violate the margin."""
    hinge = (_compute_hardest_gaps(embeddings, labels, pair_mask) + margin).relu()
    return hinge.sum() / (2 * (hinge > 0).sum().clamp(min=1))


def soft_triplet_loss(
    embeddings: Tensor, labels: Tensor, pair_mask: Tensor | None = None
) -> Tensor:
    """The batch-hard triplets under a softplus, which has a gradient beyond the margin."""
    scale, margin = 8, 0.2
    gaps = _compute_hardest_gaps(embeddings, labels, pair_mask)
    return nn.functional.softplus(scale * (gaps + margin)).mean()


def contrastive_loss(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """A softmax of each positive pair's similarity against all negatives of its first crop."""
    logits = compute_cosines(embeddings, embeddings) / temperature
    is_positive = labels[:, None] == labels
    negative_logits = logits.masked_fill(is_positive, MASKED_LOGIT).logsumexp(1)
    anchors, positives = is_positive.clone().fill_diagonal_(False).nonzero().T
    losses = nn.functional.softplus(negative_logits[anchors] - logits[anchors, positives])
    return losses.sum() / max(len(losses), 1)


def distillation_loss(embeddings: Tensor, targets: Tensor) -> Tensor:
    """The weighted mean cosine distance between (N, D) student and teacher embeddings."""
    similarity = nn.functional.cosine_similarity(embeddings.float(), targets)
    return DISTILLATION_WEIGHT * (1 - similarity).mean()


def ranking_loss(
    embeddings: Tensor, targets: Tensor, queue: Tensor, queue_indices: Tensor
) -> Tensor:
    """The KL divergence between the student's and the teacher's softmax over a (Q, D) `queue`.

    `queue_indices` is (N,): each crop's own entry in the queue, which is left out.
    """
    student_log_probabilities, teacher_log_probabilities = (
        (compute_cosines(queries, queue) / RANKING_TEMPERATURE)
        .scatter(1, queue_indices[:, None], MASKED_LOGIT)
        .log_softmax(1)
        for queries in (embeddings, targets)
    )
    return nn.functional.kl_div(
        student_log_probabilities, teacher_log_probabilities, reduction="batchmean", log_target=True
    )


def binomial_deviance(
    similarity: Tensor, signs: Tensor, alpha: float, beta: float, negative_cost: float
) -> Tensor:
    """DML's cost, for matrices of cosines and of pair signs: 1, -1, or 0 to ignore a pair."""
    positive_mask, negative_mask = signs > 0, signs < 0
    weights = positive_mask / positive_mask.sum().clamp(
        min=1
    ) + negative_mask / negative_mask.sum().clamp(min=1)
    costs = torch.where(negative_mask, -negative_cost, 1.0)
    return (weights * nn.functional.softplus(-alpha * (similarity - beta) * costs)).sum()


def fisher_criterion(similarity: Tensor, signs: Tensor) -> Tensor:
    """The negated squared gap between both signs' mean cosines, over the cosines' variance."""

    def compute_mean(values: Tensor, mask: Tensor) -> Tensor:
        return (values * mask).sum() / mask.sum().clamp(min=1)

    gap = compute_mean(similarity, signs > 0) - compute_mean(similarity, signs < 0)
    deviations = similarity - compute_mean(similarity, signs != 0)
    return -gap.square() / compute_mean(deviations.square(), signs != 0).clamp(min=1e-12)


def compute_cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """(..., N, D) and (..., M, D) to (..., N, M), in at least FP32 even under autocast."""
    dtype = torch.promote_types(queries.dtype, torch.float32)
    with torch.autocast(queries.device.type, enabled=False):
        queries, keys = (nn.functional.normalize(x.to(dtype), dim=-1) for x in (queries, keys))
        return queries @ keys.mT


def _compute_hardest_gaps(embeddings: Tensor, labels: Tensor, pair_mask: Tensor | None) -> Tensor:
    """Return the squared distance to the furthest positive minus that to the nearest negative."""
    distances = 2 - 2 * compute_cosines(embeddings, embeddings)
    is_positive = labels[:, None] == labels
    is_negative = ~is_positive if pair_mask is None else ~is_positive & pair_mask
    # A squared distance is at most 4, so an anchor without a negative has no loss.
    return torch.where(is_positive, distances, 0).amax(1) - distances.where(is_negative, 8).amin(1)
