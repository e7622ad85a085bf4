"""Time and memory on large inputs: galleries, evaluation, and a long run of calls."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from cdpm.benchmarks.speed.scenes import draw_street_scene
from cdpm.benchmarks.speed.timing import call_repeatedly, time_interleaved
from cdpm.runtime.embedder import Embedder
from cdpm.runtime.evaluation.metrics import compute_scores
from cdpm.runtime.evaluation.samples import Sample
from cdpm.runtime.gallery.gallery import Gallery
from cdpm.runtime.linear_algebra import l2_normalize

ADD_BATCH_SIZE = 10_000
ENTRIES_PER_PERSON = 10
TIMING_SECONDS = 2
ROLLING_FRAME_COUNT, ROLLING_BOX_COUNT = 100, 8


def measure_gallery(entry_count: int) -> dict[str, float]:
    import faiss

    embedder = Embedder()
    faiss_index, queries = faiss.IndexFlatIP(embedder.dim), _draw_embeddings(32, embedder.dim, 1)
    with tempfile.TemporaryDirectory() as name, Gallery(Path(name, "g.db"), embedder) as writer:
        measurements = {"adding all, s": _fill_gallery(writer, entry_count, faiss_index.add)}
        initial_megabytes, start_time = _get_resident_megabytes(), time.perf_counter()
        with Gallery(writer.path) as reader:
            search_one = partial(reader.search, queries[:1])
            measurements |= {
                "opening, ms": 1000 * (time.perf_counter() - start_time),
                "first search, which loads, s": _time_call(search_one),
                "memory, MB": _get_resident_megabytes() - initial_megabytes,
                "file, MB": writer.path.stat().st_size / 1e6,
            }
            for query_count in (1, 32):
                # Five calls at a time, to outlast the other's BLAS threads, which spin for a while.
                calls = {
                    name: partial(
                        call_repeatedly, partial(index.search, queries[:query_count], 5), 5
                    )
                    for name, index in (("ours", reader), ("FAISS", faiss_index))
                }
                timings = time_interleaved(calls, TIMING_SECONDS)
                medians = {name: timing.median / 5 for name, timing in timings.items()}
                measurements |= {
                    f"{name}, {query_count} queries, ms": t for name, t in medians.items()
                }
                measurements[f"ours / FAISS, {query_count} queries"] = (
                    medians["ours"] / medians["FAISS"]
                )
            add_seconds = [_time_call(partial(writer.add, row, "new")) for row in queries]
            measurements["adding one, ms"] = 1000 * float(np.median(add_seconds))
            measurements["removing one person, s"] = _time_call(partial(writer.remove, "person 7"))
            measurements["next search, s"] = _time_call(search_one)
    return measurements


def measure_rolling_gallery(entry_count: int) -> dict[str, float]:
    """Alternate frames that identify and add with frames that also forget the oldest entries."""
    embedder = Embedder()
    frame_seconds: dict[bool, list[list[float]]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as name, Gallery(Path(name, "g.db"), embedder) as gallery:
        _fill_gallery(gallery, entry_count, lambda _: None)
        gallery.search([])
        for frame_index in range(2 * ROLLING_FRAME_COUNT):
            embeddings = _draw_embeddings(ROLLING_BOX_COUNT, embedder.dim, frame_index)
            start, forgets = frame_index * ROLLING_BOX_COUNT, frame_index // 10 % 2 == 1
            calls: list[Callable[[], object]] = [
                partial(gallery.identify, embeddings, 0.5),
                partial(
                    gallery.add, embeddings, f"visitor {frame_index}", time=entry_count + start
                ),
                partial(gallery.forget, before=start + ROLLING_BOX_COUNT),
            ]
            frame_seconds[forgets].append(list(map(_time_call, calls[: 2 + forgets])))
        forgotten_count = entry_count + 2 * ROLLING_FRAME_COUNT * ROLLING_BOX_COUNT - len(gallery)
    adding_ms, rolling_ms = (np.array(frame_seconds[forgets]) * 1000 for forgets in (False, True))
    return {
        "frame that only adds, ms": adding_ms.sum(1).mean(),
        "rolling frame, ms": rolling_ms.sum(1).mean(),
        "rolling / only adding": rolling_ms.sum(1).mean() / adding_ms.sum(1).mean(),
        "entries forgotten": forgotten_count,
        "slowest call, ms": max(adding_ms.max(), rolling_ms.max()),
    }


def measure_evaluation(gallery_count: int) -> dict[str, float]:
    query_count = gallery_count * 12 // 82
    samples = [
        Sample(Path(str(index)), str(index % 3000), str(index % 7))
        for index in range(query_count + gallery_count)
    ]
    embeddings = _draw_embeddings(len(samples), 768, 0)
    query = embeddings[:query_count], samples[:query_count]
    tracemalloc.start()
    seconds = _time_call(
        partial(compute_scores, *query, embeddings[query_count:], samples[query_count:])
    )
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return {
        "queries": query_count,
        "gallery": gallery_count,
        "seconds": seconds,
        "peak MB beyond the embeddings": peak_megabytes,
    }


def measure_calls(call_count: int) -> dict[str, float]:
    """Track resident memory over calls with mostly few boxes, and occasionally up to 40."""
    embedder, (frame, boxes) = Embedder(), draw_street_scene((1080, 1920), 40)
    box_counts = np.minimum(np.random.default_rng(0).zipf(2.2, call_count) - 1, len(boxes))
    measurements = {}
    for call_number, box_count in enumerate(box_counts, 1):
        embedder.embed_boxes(frame, np.roll(boxes, call_number, 0)[:box_count], color="bgr")
        if call_number in (call_count // 20, call_count // 2, call_count):
            measurements[f"MB after {call_number} calls"] = _get_resident_megabytes()
    return measurements


WORKLOADS: dict[str, Callable[[int], dict[str, float]]] = {
    "gallery": measure_gallery,
    "rolling": measure_rolling_gallery,
    "evaluation": measure_evaluation,
    "calls": measure_calls,
}


def _fill_gallery(
    gallery: Gallery, entry_count: int, on_batch: Callable[[np.ndarray], object]
) -> float:
    """Add random entries whose times are their indices. Return the seconds spent in `add`."""
    seconds = 0.0
    for start in range(0, entry_count, ADD_BATCH_SIZE):
        indices = range(start, min(start + ADD_BATCH_SIZE, entry_count))
        embeddings = _draw_embeddings(len(indices), gallery.dim, entry_count + start)
        labels = [f"person {index // ENTRIES_PER_PERSON}" for index in indices]
        seconds += _time_call(partial(gallery.add, embeddings, labels, time=indices))
        on_batch(embeddings)
    return seconds


def _draw_embeddings(row_count: int, dim: int, seed: int) -> np.ndarray:
    return l2_normalize(np.random.default_rng(seed).random((row_count, dim), np.float32) - 0.5)


def _time_call(call: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def _get_resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6
