"""How the operators and the loops scale with order, dimension and length."""
