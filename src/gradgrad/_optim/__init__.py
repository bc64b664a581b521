"""Second-order optimizers, and the Jacobian of residuals by weights."""
