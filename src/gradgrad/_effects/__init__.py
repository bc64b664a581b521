"""What a computation does besides giving values: its writes and its random draws."""
