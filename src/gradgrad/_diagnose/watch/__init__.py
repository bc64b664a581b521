"""One evaluation of a loss under observation: what it did, in float64 if asked, then undone."""
