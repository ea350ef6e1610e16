"""AMD's matrix cores, one design a file. `base.py` has what they share."""

from fpsim.array.matrix_cores.base import MatrixCore
from fpsim.array.matrix_cores.cdna1 import Cdna1
from fpsim.array.matrix_cores.cdna2 import Cdna2
from fpsim.array.matrix_cores.cdna3 import Cdna3
from fpsim.array.matrix_cores.rdna3 import Rdna3

__all__ = ["Cdna1", "Cdna2", "Cdna3", "MatrixCore", "Rdna3"]
