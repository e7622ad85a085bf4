"""Accuracy benchmarks on real data sets."""
