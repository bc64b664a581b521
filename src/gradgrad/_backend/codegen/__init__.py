"""What the CPU and the GPU share, from a schedule on: memory, LLVM text and the cache."""
