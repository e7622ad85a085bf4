"""Data set readers, retrieval metrics and thresholds. None of them needs torch."""
