"""The audit, the tests and the benchmarks on CUDA."""
