"""The gallery's embeddings in memory, and exact search among them with NumPy's BLAS."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from cdpm.runtime.threads import run_in_parallel

GROUP_SIZE = 130
"""Only the groups of entries whose maximum score is among the best are sorted."""
BLOCK_SIZE = 32 * GROUP_SIZE
"""Entries in one allocation. The index grows by a block, so embeddings are never reallocated."""
QUERY_BATCH_SIZE = 64
ATTRIBUTES = np.dtype(
    [("id", "i8"), ("person_id", "i8"), ("time", "f8"), ("camera", "i4"), ("is_labeled", "?")],
    align=True,
)
_BLAS_LOCK = threading.RLock()


class FlatIndex:
    """Each entry is a column, which BLAS multiplies a fifth faster than a row."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self._attribute_buffer = np.empty(0, ATTRIBUTES)
        self.attributes = self._attribute_buffer
        """One record for each column, in no particular order."""
        self._blocks: list[np.ndarray] = []

    def append(self, attributes: np.ndarray, embeddings: np.ndarray) -> None:
        start, end = len(self.attributes), len(self.attributes) + len(attributes)
        if end > len(self._attribute_buffer):
            self._attribute_buffer = np.empty(end + end // 4, ATTRIBUTES)
            self._attribute_buffer[:start] = self.attributes
        self._attribute_buffer[start:end] = attributes
        self.attributes = self._attribute_buffer[:end]
        while len(embeddings):
            block_index, offset = divmod(start, BLOCK_SIZE)
            if block_index == len(self._blocks):
                self._blocks.append(np.zeros((self.dim, BLOCK_SIZE), np.float32))
            # A group at a time, so that the transposition stays in the processor's cache.
            column_count = min(len(embeddings), GROUP_SIZE, BLOCK_SIZE - offset)
            self._blocks[block_index][:, offset : offset + column_count] = embeddings[
                :column_count
            ].T
            start, embeddings = start + column_count, embeddings[column_count:]

    def remove(self, entry_ids: Sequence[int]) -> None:
        """Overwrite these entries' columns with the last ones, and zero the rest of them."""
        ids = self.attributes["id"]
        columns = np.flatnonzero((ids >= min(entry_ids)) & (ids <= max(entry_ids)))
        columns = columns[np.isin(ids[columns], entry_ids)]
        remaining_count = len(ids) - len(columns)
        target_columns = columns[columns < remaining_count]
        source_columns = np.setdiff1d(
            np.arange(remaining_count, len(ids)), columns, assume_unique=True
        )
        for block, positions, offsets in self._group_by_block(target_columns):
            block[:, offsets] = self.get_embeddings(source_columns[positions]).T
        self.attributes[target_columns] = self.attributes[source_columns]
        del self._blocks[-(-remaining_count // BLOCK_SIZE) :]
        if offset := remaining_count % BLOCK_SIZE:
            self._blocks[-1][:, offset : offset + len(columns)] = 0
        self.attributes = self.attributes[:remaining_count]

    def get_embeddings(self, columns: np.ndarray) -> np.ndarray:
        embeddings = np.empty((len(columns), self.dim), np.float32)
        for block, positions, offsets in self._group_by_block(columns):
            embeddings[positions] = block.take(offsets, 1).T
        return embeddings

    def search(
        self,
        queries: np.ndarray,
        k: int,
        masks: Sequence[np.ndarray | None] = (None,),
        per_person: bool = False,
    ) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
        """Yield, for each query, the attributes and scores of each mask's `k` best entries.

        Of equal scores, the lower id comes first. With `per_person`, only a person's best counts.
        """
        entry_count = len(self.attributes)
        for start in range(0, len(queries), QUERY_BATCH_SIZE):
            scores, maxima = self._compute_scores(queries[start : start + QUERY_BATCH_SIZE])
            for query_scores, query_maxima in zip(scores, maxima, strict=True):
                mask_matches = []
                for mask in masks:
                    groups, group_maxima = query_scores, query_maxima
                    if mask is not None:
                        groups = np.full_like(query_scores, -np.inf)
                        np.copyto(
                            groups.reshape(-1)[:entry_count],
                            query_scores.ravel()[:entry_count],
                            where=mask,
                        )
                        group_maxima = groups.max(1)
                    mask_matches.append(
                        self._select_top_entries(groups, group_maxima, k, per_person)
                    )
                yield mask_matches

    def _select_top_entries(
        self, groups: np.ndarray, maxima: np.ndarray, k: int, per_person: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        group_count = k
        while True:
            # At least `group_count` entries reach the cutoff. Masked ones score below -2.
            is_complete = group_count >= len(maxima)
            cutoff = (
                -2 if is_complete else max(-2, np.partition(maxima, -group_count)[-group_count])
            )
            group_indices = (maxima >= cutoff).nonzero()[0]
            candidates = groups[group_indices]
            if is_complete and not per_person and k < candidates.size:
                cutoff = max(-2, np.partition(candidates, -k, None)[-k])
            rows, offsets = (candidates >= cutoff).nonzero()
            scores = candidates[rows, offsets]
            attributes = self.attributes.take(group_indices[rows] * GROUP_SIZE + offsets)
            order = np.lexsort((attributes["id"], -scores))
            if per_person:
                first_indices = np.unique(attributes["person_id"][order], return_index=True)[1]
                order = order[np.sort(first_indices)]
            if len(order) >= k or is_complete or cutoff == -2:
                return attributes.take(order[:k]), scores[order[:k]]
            group_count *= 4

    def _compute_scores(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (Q, G, GROUP_SIZE) scores, padded with -inf, and their (Q, G) maxima."""
        entry_count = len(self.attributes)
        maxima = np.empty((len(queries), -(-entry_count // GROUP_SIZE)), np.float32)
        groups = np.empty((*maxima.shape, GROUP_SIZE), np.float32)
        scores = groups.reshape(len(queries), -1)
        scores[:, entry_count:] = -np.inf

        def score_block(block_index: int) -> None:
            start = block_index * BLOCK_SIZE
            output = scores[:, start : min(entry_count, start + BLOCK_SIZE)]
            np.matmul(queries, self._blocks[block_index][:, : output.shape[1]], out=output)
            group_slice = slice(start // GROUP_SIZE, (start + BLOCK_SIZE) // GROUP_SIZE)
            groups[:, group_slice].max(2, out=maxima[:, group_slice])

        _run_in_threads(score_block, len(self._blocks))
        return groups, maxima

    def _group_by_block(
        self, columns: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each block, its positions in `columns`, and their offsets in the block."""
        block_indices, offsets = np.divmod(columns, BLOCK_SIZE)
        for block_index in np.unique(block_indices):
            positions = np.flatnonzero(block_indices == block_index)
            yield self._blocks[block_index], positions, offsets[positions]


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _run_in_threads(job: Callable[[int], None], job_count: int) -> None:
    """Run the jobs on as many threads as BLAS would use, and limit BLAS itself to one.

    After a product, OpenBLAS's threads spin for about 0.1 s, on cores that the next frame needs.
    """
    queue, blas = iter(range(job_count)), _get_blas_controller()

    def drain_queue() -> None:
        with blas.limit(limits=1):  # MKL and OpenMP keep this setting for each thread.
            for job_index in queue:
                job(job_index)

    with _BLAS_LOCK:
        thread_count = min(
            job_count, max((library["num_threads"] for library in blas.info()), default=1)
        )
        if thread_count <= 1:
            drain_queue()
            return
        with blas.limit(limits=1), ThreadPoolExecutor(thread_count) as pool:
            run_in_parallel(drain_queue, pool, thread_count)
