"""Writes launches as LLVM IR, and compiles that to PTX."""
