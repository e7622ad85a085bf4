"""The subjects of `cdpm measure`: one module each, with `add_arguments` and `run`."""
