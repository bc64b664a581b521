"""The ready-made losses behind `gg.losses`."""
