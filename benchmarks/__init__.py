"""Latency and accuracy measurements."""
