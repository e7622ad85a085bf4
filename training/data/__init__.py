"""The training data pipeline: labels, annotations, sampling, decoding and augmentation."""
