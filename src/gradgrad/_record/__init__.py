"""Python in, recording out: the user's code runs for real, and only its tensor work waits."""
