"""One training step of thirteen losses, under `gg.compile` and under its peers."""
