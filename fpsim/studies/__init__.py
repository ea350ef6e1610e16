"""Work made of many runs: ensembles, sweeps, diagnosis and training."""
