"""Decoding, cropping and resizing: from a caller's images and boxes to model inputs."""
