"""`grad`, `laplacian`, `partials` and their kin."""
