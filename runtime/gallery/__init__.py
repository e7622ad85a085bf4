"""A store of known people, searched exactly."""
