"""AMD's matrix cores, one design a file. `base.py` has what they share."""

from fpsim.matrix_units.amd.base import MatrixCore
from fpsim.matrix_units.amd.cdna1 import Cdna1
from fpsim.matrix_units.amd.cdna2 import Cdna2
from fpsim.matrix_units.amd.cdna3 import Cdna3
from fpsim.matrix_units.amd.rdna3 import Rdna3

__all__ = ["Cdna1", "Cdna2", "Cdna3", "MatrixCore", "Rdna3"]
