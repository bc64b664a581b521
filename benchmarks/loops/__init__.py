"""Whole training programs, with the libraries and the habits of the people who write them.

Each builder gives `(train, parameters)`, where `train(n)` takes `n` iterations. If it cannot stop
after exactly that many, it gives the number that it took. None of them knows of gradgrad.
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
    "tiny_slope": "small:slope",
    "ntk_weights": "small:tangent_kernel",
    "md_inference": "simulations:dynamics",
    "vmc_ferminet": "monte_carlo:make",
    "phonon_hessian": "simulations:phonons",
    "ode_dense_output": "small:spring",
    "deeponet_aligned": "small:deeponet",
}
