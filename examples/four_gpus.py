"""One binary16 product on the tensor cores of four simulated GPUs. Only the last two agree."""

import numpy as np

import fpsim

a, b = fpsim.generate("normal", (32, 512), seed=0), fpsim.generate("normal", (512, 32), seed=1)
products = {
    device: fpsim.matmul(a, b, order="tensor-core", storage="binary16", device=device)
    for device in ("v100", "a100", "h100", "b200")
}
for device, product in products.items():
    equal = np.mean(product.bits == products["h100"].bits)
    print(
        f"{device}: C[0, 0] = {product.bits[0, 0]:#010x}, median error {np.median(abs(product.ulps)):.1f} ULPs, "
        f"{equal:.0%} equal to the h100's; evidence: {product.evidence}"
    )
