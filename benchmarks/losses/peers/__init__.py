"""What gradgrad is measured against: the workloads under Inductor and under JAX."""
