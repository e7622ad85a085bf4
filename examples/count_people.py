"""Count the different people in a video, with Norfair: python examples/count_people.py VIDEO"""

import sys
from pathlib import Path

from cdpm import Embedder, ReIdentifier  # Before NumPy: see docs/trackers.md.

# isort: split
from norfair import Detection, Tracker
from video_source import read_detections

tracker = Tracker(distance_function="iou", distance_threshold=0.8, initialization_delay=2)
person_ids = set()
with ReIdentifier(Embedder()) as reidentifier:
    for frame, rows, timestamp in read_detections(Path(sys.argv[1])):
        detections = [Detection(row[:4].reshape(2, 2)) for row in rows if row[4] >= 0.5]
        # Norfair also returns the tracks that it only predicts, whose boxes show nobody.
        tracks = [
            track for track in tracker.update(detections) if track.last_detection in detections
        ]
        boxes = [track.last_detection.points.ravel() for track in tracks]
        track_ids = [track.id for track in tracks]
        person_ids.update(
            reidentifier.update(frame, boxes, track_ids, color="rgb", timestamp=timestamp)
        )
print(len({reidentifier.resolve_id(person_id) for person_id in person_ids} - {-1}), "people")
