"""The simulated machine: the clock, memory, atomics, races and the two drivers."""
