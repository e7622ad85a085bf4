"""Fitting a model's last layer to unlabelled tracks from the user's cameras. It needs no torch."""
