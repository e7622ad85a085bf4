"""Estimating extreme quantiles of impostor scores from few people."""

import numpy as np

MIN_PAIR_COUNT = 45
TAIL_PAIR_COUNT = 60
"""The top scores of this many pairs of people are the tail. Past them it is extrapolated."""
MAX_TAIL_FRACTION = 0.1
MAX_COSINE = 0.9995
BOOTSTRAP_COUNT = 100
CONFIDENCE = 0.8


def estimate_upper_quantiles(
    scores: np.ndarray, query_people: np.ndarray, rates: np.ndarray
) -> np.ndarray | None:
    """Return upper confidence bounds on the cosine that each fraction in `rates` exceeds.

    `scores` is (queries, people), with NaN where there is no pair. `query_people` is (queries,).
    The tail is modelled as exponential in Fisher's z = artanh(cosine), which is unbounded.
    Returns `None` for fewer than `MIN_PAIR_COUNT` pairs of people.
    """
    rows, columns = np.nonzero(~np.isnan(scores))
    person_count = scores.shape[1]
    pair_ids = query_people[rows] * person_count + columns
    score_counts = np.bincount(pair_ids, minlength=person_count**2)
    is_pair = (score_counts > 0).reshape(person_count, person_count).astype(np.float32)
    if is_pair.sum() < MIN_PAIR_COUNT:
        return None
    tail_fraction = min(MAX_TAIL_FRACTION, TAIL_PAIR_COUNT / float(is_pair.sum()))
    anchor_rates = np.maximum(rates, tail_fraction)
    cosines = scores[rows, columns]
    order = np.argsort(-cosines)[: int(5 * anchor_rates.max() * len(cosines))]
    z_scores = np.arctanh(cosines[order].clip(-MAX_COSINE, MAX_COSINE), dtype=np.float64)
    first_people, second_people = np.divmod(pair_ids[order], person_count)
    # Each pair of people has the same total weight, however many crops they have.
    pair_weights = 1 / score_counts[pair_ids[order]]

    def estimate_quantiles(person_weights: np.ndarray) -> np.ndarray:
        weights = pair_weights * person_weights[first_people] * person_weights[second_people]
        fractions = weights.cumsum() / (person_weights @ is_pair @ person_weights)
        indices = np.searchsorted(fractions[:-1], [*anchor_rates, tail_fraction])
        tail = slice(indices[-1] + 1)
        mean_excess = np.average(z_scores[tail], weights=weights[tail]) - z_scores[indices[-1]]
        quantiles: np.ndarray = z_scores[indices[:-1]] + mean_excess * np.log(anchor_rates / rates)
        return quantiles

    # A Bayesian bootstrap over people, not crops: two similar people produce many high scores.
    resamples = np.random.default_rng(0).standard_exponential((BOOTSTRAP_COUNT, person_count), "f")
    bounds = np.quantile(list(map(estimate_quantiles, resamples)), CONFIDENCE, axis=0)
    thresholds: np.ndarray = np.tanh(np.maximum.accumulate(bounds))
    return np.where(thresholds < MAX_COSINE - 1e-4, thresholds + 1e-6, 1.001)
