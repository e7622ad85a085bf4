import numpy as np

from cdpm.benchmarks.accuracy.mapping import measure_mapping
from cdpm.runtime.evaluation.datasets import read_dataset
from tests.runtime.gallery.helpers import PixelEmbedder


def test_fitted_mapping_scores_near_a_fresh_gallery_and_a_wrong_one_does_not(market):
    models, dataset = (PixelEmbedder("old"), PixelEmbedder("new", height=6)), read_dataset(market)
    scores = measure_mapping(*models, dataset, None)
    assert abs(scores["all mapped"].map - scores["all embedded again"].map) < 5
    wrong_scores = measure_mapping(*models, dataset, np.eye(96, 72)[::-1])
    assert wrong_scores["all mapped"].map < scores["all mapped"].map / 2
