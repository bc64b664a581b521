"""Which axes are rows, which ops share a tile, and which share a loop."""
