"""Data sets, metrics, models, losses, recipes and the training loop."""
