"""Whether two runs differ only by rounding, and if not, where and why. Start with `comparing.py`.

The audits show that each operation of each run is right for its inputs. What is left to show is that the two runs are
the same function of the same inputs. So both are replayed in float64, a step at a time, from the first run's weights.
Without rounding they must give the same gradients, weights and outputs, whichever kernels they use on the way.
"""
