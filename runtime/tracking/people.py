"""The people that a `ReIdentifier` knows: a bounded cache of templates, and an optional gallery."""

import io
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.gallery.people import UnknownPersonError
from cdpm.runtime.tracking.impostors import ImpostorBaselines
from cdpm.runtime.tracking.matching import Matcher
from cdpm.runtime.tracking.saved_thresholds import SavedThresholds
from cdpm.runtime.tracking.tracklets import Embedding, Template, Tracklet

MAX_CACHED_TEMPLATES = 4096
MAX_TEMPLATES_PER_PERSON = 8
MAX_ENTRIES_PER_VISITOR = 16
MAX_ALIASES = 16384
COHORT_SIZE = 128
"""The number of each camera's latest templates from which its cohort is drawn."""
CANDIDATE_COUNT = 32


class PersonRegistry:
    """Allocates person ids, and keeps the cache and the gallery consistent. Not thread-safe."""

    def __init__(self, gallery: Gallery | None, baselines: ImpostorBaselines) -> None:
        self._gallery, self._baselines = gallery, baselines
        self._templates: OrderedDict[int, list[Template]] = OrderedDict()
        """By person id, least recently seen first."""
        self._recent: dict[str | None, deque[Template]] = defaultdict(
            lambda: deque(maxlen=COHORT_SIZE)
        )
        self._aliases: OrderedDict[int, int] = OrderedDict()
        self._ids = itertools.count(1)
        if gallery is not None:  # The neighbors of a random query are a sample for the cohorts.
            self.load_neighbors(np.random.default_rng(0).standard_normal(gallery.dim, np.float32))

    def create_matcher(self, tracklets: Sequence[Template] = ()) -> Matcher:
        """Return a matcher for the cached people and, with hindsight, a run's `tracklets`."""
        cached = (template for recent in self._recent.values() for template in recent)
        cohort = [template for template in (*cached, *tracklets) if template.person_id >= 0]
        person_count = max(
            len(self._templates) if self._gallery is None else self._gallery.person_count,
            len({template.person_id for template in cohort}),
        )
        saved_thresholds = None
        if self._gallery is not None and (calibration := self._gallery.calibration) is not None:
            saved_thresholds = SavedThresholds(self._gallery, calibration)
        return Matcher(cohort, self._baselines, person_count, saved_thresholds, bool(tracklets))

    def get_templates(self, person_id: int) -> list[Template]:
        return self._templates.get(person_id, [])

    def get_label(self, person_id: int) -> str | int | None:
        return None if self._gallery is None else self._gallery.get_label(person_id)

    def resolve_id(self, person_id: int) -> int:
        if self._gallery is not None:
            return self._gallery.resolve_id(person_id)
        while person_id in self._aliases:
            person_id = self._aliases[person_id]
        return person_id

    def find_candidates(self, query: Template) -> list[int]:
        """Return the ids of the cached people who most resemble `query`, or were seen last."""
        self.load_neighbors(query.embedding)
        person_ids = list(self._templates)
        if len(person_ids) <= 2 * CANDIDATE_COUNT:
            return person_ids
        embedding = query.embedding
        if recent := self._recent.get(query.camera):
            embedding = embedding - np.mean([template.embedding for template in recent], axis=0)
        scores = [max(t.embedding @ embedding for t in group) for group in self._templates.values()]
        nearest_ids = [person_ids[index] for index in np.argsort(scores)[-CANDIDATE_COUNT:]]
        return list(dict.fromkeys([*nearest_ids, *person_ids[-CANDIDATE_COUNT // 2 :]]))

    def load_neighbors(self, embedding: Embedding) -> list[int]:
        """Cache the gallery's people who are nearest to `embedding`, and return their ids."""
        if self._gallery is None:
            return []
        matches = self._gallery.search_people(embedding, k=CANDIDATE_COUNT)[0]
        for match in reversed(matches):
            cached_ids = {template.entry_id for template in self.get_templates(match.person_id)}
            if match.entry_id in cached_ids:
                continue
            cameras = {e.id: e.camera for e in self._gallery.entries(person_id=match.person_id)}
            vectors = dict(zip(*self._gallery.get_person_vectors(match.person_id), strict=True))
            latest_ids = list(vectors)[1 - MAX_TEMPLATES_PER_PERSON :]
            for entry_id in dict.fromkeys([*latest_ids, match.entry_id]):
                if entry_id in vectors and entry_id in cameras and entry_id not in cached_ids:
                    template = Template(cameras[entry_id], vectors[entry_id].copy())
                    template.entry_id = entry_id
                    self.assign(template, match.person_id)
        return [match.person_id for match in matches]

    def synchronize(self, person_id: int) -> bool:
        """Apply another process's erasure or merge of `person_id`. Return whether there was one."""
        if self._gallery is None:
            return False
        resolved_id = self._gallery.resolve_id(person_id)
        if resolved_id != person_id:
            self._move_templates(person_id, resolved_id)
        elif self._gallery.has_person(person_id):
            return False
        else:
            self._evict(person_id)
        return True

    def assign(self, template: Template, person_id: int) -> None:
        """Make `template` one of the cached templates of `person_id`."""
        self._detach(template)
        template.person_id = person_id
        templates = self._templates.setdefault(person_id, [])
        templates.append(template)
        self._templates.move_to_end(person_id)
        if template not in (recent := self._recent[template.camera]):
            recent.append(template)
        if len(templates) > MAX_TEMPLATES_PER_PERSON:
            templates.remove(next((t for t in templates if not _is_open(t)), template))
        excess = sum(map(len, self._templates.values())) - MAX_CACHED_TEMPLATES
        for oldest_id, group in list(itertools.islice(self._templates.items(), max(excess, 0))):
            if any(map(_is_open, group)):
                self._templates.move_to_end(oldest_id)
            else:
                self._evict(oldest_id)

    def create_person(self, tracklet: Tracklet, **details: Any) -> None:
        """Allocate an id for `tracklet`. `details` are the arguments of `Gallery.add_person`."""
        if self._gallery is None:
            person_id = next(self._ids)
        else:
            details = _describe_entry(tracklet) | details
            if tracklet.entry_id is not None:
                details["replaces"] = tracklet.entry_id
            person_id = self._gallery.add_person(tracklet.embedding, **details)
            entry_ids = self._gallery.get_person_vectors(person_id)[0]
            tracklet.entry_id = next(iter(entry_ids), None)
        self.assign(tracklet, person_id)
        tracklet.is_founder = True

    def merge_people(self, source_id: int, target_id: int) -> None:
        if self._gallery is None:
            self._aliases[source_id] = target_id
            if len(self._aliases) > MAX_ALIASES:
                self._aliases.popitem(last=False)
        else:
            entry_ids = self._gallery.get_person_vectors(source_id)[0]
            try:
                target_id = self._gallery.merge_people(source_id, target_id)
            except UnknownPersonError:
                return
            if self.get_label(target_id) is not None:  # Labeled people gain no entries.
                self._gallery.remove_ids(entry_ids)
                for template in self.get_templates(source_id):
                    template.entry_id = None
        self._move_templates(source_id, target_id)

    def store(self, tracklet: Tracklet, **details: Any) -> None:
        """Save the mean embedding of a visitor's `tracklet`, replacing its earlier entry.

        Labeled people gain no entries, so that a false match cannot alter an enrollment.
        """
        if self._gallery is None or tracklet.person_id < 0:
            return
        entry_ids = list(self._gallery.get_person_vectors(tracklet.person_id)[0])
        if self.get_label(tracklet.person_id) is not None:
            if tracklet.entry_id is not None and tracklet.entry_id not in entry_ids:
                self._gallery.remove_ids(tracklet.entry_id)  # It was stored under a visitor.
                tracklet.entry_id = None
            return
        replaced_ids = [tracklet.entry_id] if tracklet.entry_id is not None else []
        with suppress(UnknownPersonError):  # Someone who was erased while visible stays erased.
            (tracklet.entry_id,) = self._gallery.add_to_person(
                tracklet.person_id,
                tracklet.embedding,
                replaces=replaced_ids or entry_ids[: 1 - MAX_ENTRIES_PER_VISITOR],
                **_describe_entry(tracklet) | details,
            )

    def expire_visitors(self, before: float) -> None:
        """Forget the unlabeled people who were last seen before the Unix time `before`."""
        if self._gallery is not None:  # `synchronize` evicts them when they are next candidates.
            self._gallery.forget(before=before, keep_labeled=True)
            return
        for person_id, templates in list(self._templates.items()):
            if all(isinstance(t, Tracklet) and t.last.timestamp < before for t in templates):
                self._evict(person_id)

    def _detach(self, template: Template) -> None:
        if template in (templates := self.get_templates(template.person_id)):
            templates.remove(template)
            if not templates:
                del self._templates[template.person_id]

    def _move_templates(self, source_id: int, target_id: int) -> None:
        for template in self._templates.pop(source_id, []):
            self.assign(template, target_id)

    def _evict(self, person_id: int) -> None:
        self._templates.pop(person_id, None)
        for recent in self._recent.values():
            for template in [t for t in recent if t.person_id == person_id]:
                recent.remove(template)


def encode_jpeg(crop: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(crop).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _is_open(template: Template) -> bool:
    return isinstance(template, Tracklet) and template.is_open


def _describe_entry(tracklet: Tracklet) -> dict[str, Any]:
    """The stored crop lets `cdpm index --rebuild` keep the person through a change of model."""
    details: dict[str, Any] = {"camera": tracklet.camera, "time": tracklet.last.timestamp}
    if tracklet.best_samples and (crop := tracklet.best_samples[0].crop) is not None:
        details["crop"] = encode_jpeg(crop)
    return details
