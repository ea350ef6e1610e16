"""What allowing TF32 costs: binary32 inputs lose 13 bits on their way into the tensor core."""

import numpy as np

import fpsim

a, b = fpsim.generate("normal", (32, 1024), seed=0), fpsim.generate("normal", (1024, 32), seed=1)
for name, order in (("binary32", "tiled"), ("tf32", "tensor-core")):
    product = fpsim.matmul(a, b, order=order, device="a100")
    verdict = fpsim.diagnose("matmul", a, b, got=product.value).verdict
    print(f"{name:8}  median error {np.median(product.backward_error) * 2**24:6.2f} u|A||B|  diagnosed as {verdict}")
