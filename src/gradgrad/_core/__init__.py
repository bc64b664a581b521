"""What every other part builds on: the mode, the twin registry, reverse mode, locations."""
