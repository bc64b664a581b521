"""From ATen operators to a handful of primitives over index spaces."""
