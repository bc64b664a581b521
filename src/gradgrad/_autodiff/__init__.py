"""`higher_order()`, the registry of twins, and reverse mode."""
