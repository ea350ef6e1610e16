"""`fpsim verify`: compare the simulator with the real libraries and GPU of this machine.

Start with `verification.py`. It takes the checks listed in `suite.py`, has `measuring.py` run them on the libraries
in `backends/`, saves the outputs through `recordings/`, and only then has `judging.py` compare them with the simulator.
Each kind of check is a file of `checks/`. `kernels/` and `samples/` hold the CUDA and PTX that the checks launch.
"""
