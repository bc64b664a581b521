"""The native back end on a CUDA device: each row region becomes part of one kernel."""
