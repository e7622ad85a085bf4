"""Keep a person's id from one camera to the next, with supervision and ByteTrack.

Run it once for each camera, at the same time or in turn:
python examples/two_cameras.py VIDEO people.db
"""

import sys
from pathlib import Path

from cdpm import Embedder, Gallery, ReIdentifier  # Before NumPy: see docs/trackers.md.

# isort: split
import supervision as sv
from trackers import ByteTrackTracker
from video_source import read_detections

video_path, gallery_path = map(Path, sys.argv[1:3])
camera, embedder, tracker = video_path.stem, Embedder(), ByteTrackTracker()
person_ids_by_track = {}
with Gallery(gallery_path, embedder) as gallery, ReIdentifier(embedder, gallery) as reidentifier:
    for frame, rows, timestamp in read_detections(video_path):
        tracked = tracker.update(sv.Detections(rows[:, :4], confidence=rows[:, 4]))
        person_ids = reidentifier.update(
            frame, tracked, tracked.tracker_id, color="rgb", camera=camera, timestamp=timestamp
        )
        for track_id, person_id in zip(tracked.tracker_id, person_ids, strict=True):
            if person_id >= 0 and person_ids_by_track.get(track_id) != person_id:
                person_ids_by_track[track_id] = person_id
                name = reidentifier.get_label(person_id) or f"person {person_id}"
                print(f"{camera}: track {track_id} is {name}")
