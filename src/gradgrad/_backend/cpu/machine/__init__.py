"""Machine code for one step on one tile, made with LLVM. Kernels know no graph."""
