"""Operators that have a twin but no public name."""

import torch

fused_weight_norm = torch._weight_norm
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence

# Not an operator: tells a trace what holds of a size that depends on data.
assume = torch._check
