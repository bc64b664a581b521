"""The native back end: regions become tables of instructions, and kernels machine code."""
