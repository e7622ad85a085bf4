"""Track people with deep-sort-realtime: python examples/track_video.py VIDEO"""

import sys
from pathlib import Path

from cdpm import Embedder  # Before NumPy: see docs/trackers.md.
from cdpm.runtime.trackers import for_deep_sort

# isort: split
from deep_sort_realtime.deepsort_tracker import DeepSort
from video_source import read_detections

tracker, embeds = DeepSort(embedder=None), for_deep_sort(Embedder(), color="rgb")
for frame_number, (frame, rows, _) in enumerate(read_detections(Path(sys.argv[1])), 1):
    detections = [
        ([x1, y1, x2 - x1, y2 - y1], confidence, "person")
        for x1, y1, x2, y2, confidence in rows
        if confidence >= 0.5
    ]
    for track in tracker.update_tracks(detections, embeds=embeds(frame, detections)):
        if track.is_confirmed() and track.time_since_update == 0:
            print(frame_number, track.track_id, *track.to_ltwh().round().astype(int), sep=",")
