"""Operators that have a twin but no public name."""

import torch

fused_weight_norm = torch._weight_norm
