"""`check`, `check_derivatives` and the audit."""
