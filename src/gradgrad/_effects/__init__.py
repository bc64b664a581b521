"""What several rooms must watch: writes, random draws, Python state and autograd graphs."""
