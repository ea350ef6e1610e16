"""The simulated GPU: devices, the clock, memory, what a kernel sees, and the two drivers."""
