"""Replay WARD's tracks as three cameras, and score the links that `ReIdentifier` makes."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cdpm.runtime.embedder import Embedder
from cdpm.runtime.errors import CdpmError
from cdpm.runtime.preprocess.images import load_image
from cdpm.runtime.tracking.reidentifier import ReIdentifier

FRAME_RATE = 10
CROP_SIZE = (48, 128)
MARGIN = 16


def measure_camera_links(
    embedder: Embedder, directory: Path, concurrency: int, first_person: int = 1, seed: int = 0
) -> dict[str, float]:
    """Return the precision, recall and F1 over pairs of tracks, with `concurrency` on screen.

    Files are named PPPPCCCCFFFF.png, for person, camera and frame. The cameras play at once, each
    with its tracks in a random order.
    """
    tracks = defaultdict(list)
    for path in sorted(directory.glob("[0-9]" * 12 + ".png")):
        if int(path.stem[:4]) >= first_person:
            tracks[path.stem[4:8], int(path.stem[:4])].append(path)
    if not tracks:
        raise CdpmError(f"--data {directory} has no files like 000100010001.png. Pass WARD's.")
    schedule: dict[tuple[int, str], dict[int, tuple[int, Path]]] = defaultdict(dict)
    free_frames: dict[str, list[int]] = defaultdict(lambda: [0] * concurrency)
    keys = list(tracks)
    for index in np.random.default_rng(seed).permutation(len(keys)):
        camera, person = keys[index]
        slot = int(np.argmin(free_frames[camera]))
        for path in tracks[camera, person]:
            schedule[free_frames[camera][slot], camera][person] = slot, path
            free_frames[camera][slot] += 1
    last_ids: dict[tuple[str, int], int] = {}
    with ReIdentifier(embedder) as reidentifier:
        for (frame_index, camera), people in sorted(schedule.items()):
            frame, boxes = _compose_frame(list(people.values()), concurrency)
            person_ids = reidentifier.update(
                frame, boxes, list(people), camera=camera, timestamp=frame_index / FRAME_RATE
            )
            last_ids |= {(camera, key): i for key, i in zip(people, person_ids, strict=True)}
    actual = np.array([reidentifier.resolve_id(last_ids[key]) for key in keys])
    is_linked = np.triu(np.equal.outer(actual, actual) & (actual >= 0), 1)
    is_genuine = np.triu(np.equal.outer(*[[person for _, person in keys]] * 2), 1)
    correct_count = 100 * int((is_linked & is_genuine).sum())
    return {
        "precision": correct_count / max(int(is_linked.sum()), 1),
        "recall": correct_count / max(int(is_genuine.sum()), 1),
        "f1": 2 * correct_count / max(int(is_linked.sum() + is_genuine.sum()), 1),
    }


def _compose_frame(
    crops: Sequence[tuple[int, Path]], slot_count: int
) -> tuple[Image.Image, list[list[int]]]:
    width, height = CROP_SIZE
    size = slot_count * (width + MARGIN) + MARGIN, height + 2 * MARGIN
    frame, boxes = Image.new("RGB", size, "gray"), []
    for slot, path in crops:
        left = MARGIN + slot * (width + MARGIN)
        frame.paste(Image.fromarray(load_image(path)[0]).resize(CROP_SIZE), (left, MARGIN))
        boxes.append([left, MARGIN, left + width, MARGIN + height])
    return frame, boxes
