"""The loop whose derivative is the same kind of loop."""
