"""Whole training programs, with the libraries and the habits of the people who write them.

Each builder gives `(train, parameters)`, where `train(n)` takes `n` iterations. None of them knows
of gradgrad.
"""

# Each module is imported only in its own process, since some libraries change PyTorch's defaults.
LOOPS = {
    "deepxde_burgers": "with_deepxde:burgers",
    "deepxde_inverse": "with_deepxde:inverse",
    "pina_burgers": "with_pina:burgers",
    "script_lbfgs": "scripts:identification",
    "pirate_causal": "scripts:allen_cahn",
    "wgan_gp_conv": "wgan:make",
    "mace_small": "molecules:mace",
    "pyg_schnet": "molecules:schnet",
    "meanflow_dit": "meanflow:make",
    "cnf_torchdiffeq": "flow:make",
    "maml_higher": "maml:make",
}
