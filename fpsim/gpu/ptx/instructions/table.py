"""Every opcode's decoder. Importing a family registers it."""

from fpsim.gpu.ptx.instructions import atomics, computing, copies, matrices, memory, warps, wmma  # noqa: F401
from fpsim.gpu.ptx.instructions.base import DECODERS

__all__ = ["DECODERS"]
