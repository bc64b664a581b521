"""`compile`: guard a trace, and tie its compiled form into autograd."""
