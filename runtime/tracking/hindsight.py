"""The second pass over video files: cluster all tracklets, now that every one is known."""

import heapq
from collections.abc import Mapping, Sequence
from itertools import batched

import numpy as np

from cdpm.runtime.tracking.matching import Matcher
from cdpm.runtime.tracking.people import PersonRegistry
from cdpm.runtime.tracking.tracklets import Template, Tracklet, are_simultaneous

NEIGHBOR_COUNT = 16
MAX_COMPARED_TEMPLATES = 8
"""Clusters are compared through this many of their heaviest templates."""
BLOCK_SIZE = 256
DOUBT_MARGIN = 0.75
KNOWN_CANDIDATE_COUNT = 4
MIN_PERSON_SECONDS = 0.35
"""A cluster that is visible for less, weighted by view quality, is noise and is not counted."""
PROVISIONAL_ID_OFFSET = 1 << 40
"""Keeps the first pass's ids apart from the gallery's."""


def identify_tracklets(
    registry: PersonRegistry, tracklets: Sequence[Tracklet]
) -> list[list[Template]]:
    """Return one cluster for each person, in order of appearance.

    The cluster of someone who is in the registry's gallery starts with their stored templates.
    """
    known_people = {}
    for tracklet in tracklets:
        if tracklet.person_id >= 0:
            tracklet.person_id += PROVISIONAL_ID_OFFSET
        for person_id in registry.load_neighbors(tracklet.embedding)[:KNOWN_CANDIDATE_COUNT]:
            if templates := registry.get_templates(person_id):
                known_people[person_id] = list(templates)
    matcher = registry.create_matcher(tracklets)
    people = []
    for cluster in cluster_tracklets(matcher, tracklets, list(known_people.values())):
        members = [template for template in cluster if isinstance(template, Tracklet)]
        seconds = [(m.last.clock - m.first.clock) * m.weight / m.sample_count for m in members]
        if sum(seconds) >= MIN_PERSON_SECONDS:
            people.append((min(member.first.timestamp for member in members), cluster))
    return [cluster for _, cluster in sorted(people, key=lambda person: person[0])]


def find_doubts(
    registry: PersonRegistry, clusters: Sequence[list[Template]]
) -> list[tuple[Template, Template, float]]:
    """Return the joins and separations whose margin is near 0, each as two of their templates."""
    tracklets = [[t for t in cluster if isinstance(t, Tracklet)] for cluster in clusters]
    matcher = registry.create_matcher([tracklet for group in tracklets for tracklet in group])
    doubts: list[tuple[Template, Template, float]] = []
    for cluster, members in zip(clusters, tracklets, strict=True):
        anchors = _select_heaviest(cluster, MAX_COMPARED_TEMPLATES + 1)
        # A new person's best track is the reference for their others.
        is_known = len(members) < len(cluster)
        for member in _select_heaviest(members, len(members))[not is_known :]:
            others = [anchor for anchor in anchors if anchor is not member]
            if (margin := score_clusters(matcher, [member], others)) < DOUBT_MARGIN:
                doubts.append((member, others[0], margin))
    for first, second in find_neighbors(matcher, dict(enumerate(tracklets))):
        margin = score_clusters(matcher, tracklets[first], tracklets[second])
        if margin > -DOUBT_MARGIN and not have_conflict(tracklets[first], tracklets[second]):
            best = [_select_heaviest(tracklets[index], 1)[0] for index in (second, first)]
            doubts.append((best[0], best[1], margin))
    return doubts


def cluster_tracklets(
    matcher: Matcher, tracklets: Sequence[Tracklet], known_people: Sequence[Sequence[Template]] = ()
) -> list[list[Template]]:
    """Agglomerate `tracklets`, best margin first, and return the clusters.

    Simultaneous tracklets never join. Each group of `known_people` starts as one cluster, and
    never joins another of them.
    """
    clusters: dict[int, list[Template]] = {
        index: list(group) for index, group in enumerate([*known_people, *zip(tracklets)])
    }
    parents = list(range(len(clusters)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    # Entries are (-margin, cluster, cluster, size of both when scored). Size 0 marks an estimate.
    heap = [(-margin, *pair, 0) for pair, margin in find_neighbors(matcher, clusters).items()]
    heapq.heapify(heap)
    margins: dict[tuple[int, int, int], float] = {}
    while heap:
        _, first, second, scored_size = heapq.heappop(heap)
        first, second = sorted((find_root(first), find_root(second)))
        if first == second or second < len(known_people):
            continue
        size = len(clusters[first]) + len(clusters[second])
        if size == scored_size:
            if not have_conflict(clusters[first], clusters[second]):
                clusters[first] += clusters.pop(second)
                parents[second] = first
        elif (first, second, size) not in margins:
            margin = score_clusters(matcher, clusters[second], clusters[first])
            margins[first, second, size] = margin
            if margin > 0:
                heapq.heappush(heap, (-margin, first, second, size))
    return list(clusters.values())


def find_neighbors(
    matcher: Matcher, clusters: Mapping[int, Sequence[Template]]
) -> dict[tuple[int, int], float]:
    """Return the pairs of clusters whose best pair of templates exceeds `-DOUBT_MARGIN`."""
    owners = [index for index, cluster in clusters.items() for _ in cluster]
    templates = [template for cluster in clusters.values() for template in cluster]
    neighbors: dict[tuple[int, int], float] = {}
    for rows in batched(range(len(templates)), BLOCK_SIZE):
        margins = np.add(*matcher.score_pairs([templates[row] for row in rows], templates))
        margins[np.equal.outer([owners[row] for row in rows], owners)] = -np.inf
        count = min(NEIGHBOR_COUNT, len(templates))
        nearest = np.argpartition(-margins, count - 1, axis=1)[:, :count]
        for row, row_margins, columns in zip(rows, margins, nearest, strict=True):
            for column in columns[row_margins[columns] > -DOUBT_MARGIN]:
                pair = min(owners[row], owners[column]), max(owners[row], owners[column])
                neighbors[pair] = max(neighbors.get(pair, -np.inf), float(row_margins[column]))
    return neighbors


def score_clusters(
    matcher: Matcher, first: Sequence[Template], second: Sequence[Template]
) -> float:
    first, second = (_select_heaviest(group, MAX_COMPARED_TEMPLATES) for group in (first, second))
    return matcher.score_groups(first, [second])[0]


def have_conflict(first: Sequence[Template], second: Sequence[Template]) -> bool:
    return any(are_simultaneous(left, right) for left in first for right in second)


def _select_heaviest(templates: Sequence[Template], count: int) -> list[Template]:
    return heapq.nlargest(count, templates, key=lambda template: template.weight)
