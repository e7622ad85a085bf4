"""From tracks to people: `ReIdentifier`, and the video pipeline of `cdpm track`."""
