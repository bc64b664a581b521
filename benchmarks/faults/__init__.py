"""How many faults `python -m gradgrad check` finds, when they are planted in sound programs."""
