"""A fake embedder with exact scores, for tests of decisions rather than of a model."""

import numpy as np

from cdpm.runtime.preprocess.boxes import clip_boxes
from cdpm.runtime.preprocess.frames import open_frame


def draw_codes(shape, people):
    """Return a frame in which each (person, pose) key of `people` is a code in its box's corner."""
    frame = np.zeros((*shape, 3), np.uint8)
    for (person, pose), box in people.items():
        left, top, right, bottom = map(int, box)
        frame[top:bottom, left : min(left + 8, right)] = person % 256, pose + 20, person % 256
    return frame


class FakeEmbedder:
    """Reads the codes of `draw_codes`.

    Two people score about `impostor_score`, and two poses of one person about `genuine_score`.
    Other images, such as the synthetic figures of the prior, score about `prior_score`.
    """

    identity, dim, views = "fake", 768, ()

    def __init__(self, impostor_score=0.2, genuine_score=0.85, prior_score=None):
        self._impostor_score, self._genuine_score = impostor_score, genuine_score
        self._prior_score = impostor_score if prior_score is None else prior_score
        self.box_count = 0

    def get_embedding(self, person, pose, impostor_score=None):
        shared = self._impostor_score if impostor_score is None else impostor_score
        variances = shared, self._genuine_score - shared, 1 - self._genuine_score
        seeds = [0], [1, person], [2, person, pose]
        embedding = sum(
            np.sqrt(variance) * np.random.default_rng(seed).standard_normal(self.dim)
            for variance, seed in zip(variances, seeds, strict=True)
        )
        return (embedding / np.linalg.norm(embedding)).astype(np.float32)

    def embed(self, images, view=None):
        indices = range(len(images))
        return np.array([self.get_embedding(1000 + i, 0, self._prior_score) for i in indices])

    def embed_boxes(self, frame, boxes, color=None, view=None):
        frame = open_frame(frame, color)
        corners = clip_boxes(boxes, frame.height, frame.width)
        self.box_count += len(corners)
        embeddings = np.zeros((len(corners), self.dim), np.float32)
        for embedding, (left, top, right, bottom) in zip(embeddings, corners, strict=True):
            if left < right and top < bottom:
                person, pose, _ = frame.crop((left, top, left + 1, top + 1))[0, 0].tolist()
                embedding[:] = self.get_embedding(person, pose - 20) if pose else 0
        return embeddings
