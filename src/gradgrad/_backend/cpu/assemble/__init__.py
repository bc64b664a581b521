"""From steps to tables of instructions, and the Python function that launches them."""
