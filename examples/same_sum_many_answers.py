"""One array, summed in the orders that real code uses."""

import fpsim

x = fpsim.generate("normal", 100_000)
print(f"exact       {float(fpsim.reduce(x).exact):.9f}")
for order in ("sequential", "numpy", "cupy", "torch", "two-pass", "kahan"):
    result = fpsim.reduce(x, order=order)
    print(f"{order:11} {result.value:.9f}  {result.ulps:+7.2f} ULPs  evidence: {result.evidence}")

for order in ("random", "binned"):
    runs = fpsim.ensemble(fpsim.reduce, x, order=order, seeds=100)
    print(f"{order:11} {runs.distinct} distinct result(s) under 100 simulated schedules")
