"""Work made of many runs: `ensembles.py` varies the seed, `sweeps.py` the size, and `training.py` trains twice.

`tallies.py` counts an ensemble's results, and `parallel.py` spreads the runs over workers. The rest serves sweeps.
"""
