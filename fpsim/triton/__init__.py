"""Triton kernels on the simulated GPU. Triton itself is imported only when `simulate` is entered."""

from fpsim.triton.simulation import simulate

__all__ = ["simulate"]
