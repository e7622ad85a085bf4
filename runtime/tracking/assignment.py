"""Live decisions: which person, old or new, each tracklet shows."""

from collections.abc import Sequence

from cdpm.runtime.tracking.matching import Matcher
from cdpm.runtime.tracking.people import PersonRegistry
from cdpm.runtime.tracking.tracklets import Tracklet, are_simultaneous

MIN_SAMPLE_COUNT = 3
"""A live tracklet is undecided until it has this many samples."""
MIN_PERSON_WEIGHT = 1.5
MAX_UNDECIDED_SECONDS = 1.0
"""A new person needs `MIN_PERSON_WEIGHT` of summed view quality, or a track this long."""
REVIEW_SAMPLE_COUNTS = frozenset({5, 8, 12, 20, 40})
HYSTERESIS = 0.5
"""A decision changes only for a margin that is this much better."""


def assign_people(
    registry: PersonRegistry,
    tracklets: Sequence[Tracklet],
    is_final: bool = False,
    is_forced: bool = False,
) -> None:
    """Decide the undecided `tracklets`, and review earlier decisions as samples accumulate.

    `is_final` reviews every tracklet. `is_forced` also gives the shortest ones a new id.
    """
    due_tracklets = [t for t in tracklets if t.sample_count and (is_final or _is_due(t))]
    if not due_tracklets:
        return
    matcher = registry.create_matcher()
    rankings = [(tracklet, _rank_people(registry, matcher, tracklet)) for tracklet in due_tracklets]
    # Where two tracklets resemble one person, the better match takes the id.
    rankings.sort(key=lambda item: -max(item[1].values(), default=0))
    for tracklet, margins in rankings:
        _assign_person_id(registry, tracklet, margins, is_forced or _can_found_person(tracklet))


def _is_due(tracklet: Tracklet) -> bool:
    if tracklet.person_id >= 0:
        return tracklet.sample_count in REVIEW_SAMPLE_COUNTS
    return tracklet.sample_count >= MIN_SAMPLE_COUNT or _is_overdue(tracklet)


def _is_overdue(tracklet: Tracklet) -> bool:
    return tracklet.last.clock - tracklet.first.clock >= MAX_UNDECIDED_SECONDS


def _can_found_person(tracklet: Tracklet) -> bool:
    return tracklet.weight >= MIN_PERSON_WEIGHT or _is_overdue(tracklet)


def _rank_people(
    registry: PersonRegistry, matcher: Matcher, tracklet: Tracklet
) -> dict[int, float]:
    """Return the margin of each candidate person, best first."""
    while True:
        groups = {}
        for person_id in [*registry.find_candidates(tracklet), tracklet.person_id]:
            others = [t for t in registry.get_templates(person_id) if t is not tracklet]
            if others and _is_available(registry, person_id, tracklet):
                groups[person_id] = others
        scores = zip(groups, matcher.score_groups([tracklet], list(groups.values())), strict=True)
        margins = dict(sorted(scores, key=lambda item: -item[1]))
        changes = [registry.synchronize(key) for key, margin in margins.items() if margin > 0]
        if not any(changes):
            return margins


def _is_available(registry: PersonRegistry, person_id: int, tracklet: Tracklet) -> bool:
    return not any(
        other is not tracklet and are_simultaneous(other, tracklet)
        for other in registry.get_templates(person_id)
    )


def _assign_person_id(
    registry: PersonRegistry, tracklet: Tracklet, margins: dict[int, float], can_create_person: bool
) -> None:
    current_id = tracklet.person_id
    best_id = next(
        (
            person_id
            for person_id, margin in margins.items()
            if margin > 0
            and registry.get_templates(person_id)
            and _is_available(registry, person_id, tracklet)
        ),
        None,
    )
    if tracklet.is_founder:
        is_alone = registry.get_templates(current_id) == [tracklet]
        if best_id is not None and is_alone and registry.get_label(current_id) is None:
            registry.merge_people(current_id, best_id)
            tracklet.is_founder = False
        return
    if current_id >= 0:
        alternative = 0 if best_id is None else margins[best_id]
        if current_id not in margins or margins[current_id] + HYSTERESIS > alternative:
            return
    if best_id is not None:
        registry.assign(tracklet, best_id)
    elif can_create_person:
        registry.create_person(tracklet)
