"""Results from the literature, beside what fpsim computes."""

import itertools

import numpy as np

import fpsim


def harmonic(name, terms):
    """The final sum, and the number of the first term that leaves it unchanged."""
    totals = np.asarray(fpsim.asarray(fpsim.generate("harmonic", terms, format=name), arithmetic=name).cumsum())
    return f"{totals[-1]:.8g} at {np.argmax(totals[1:] == totals[:-1]) + 2}"


def tensor_core(a, c, device):
    return float(fpsim.dot(a, a, c, order="tensor-core", storage="binary16", device=device).value)


a = np.uint32([0x3FF42C76, 0xBF494494, 0x3F92DB19, 0x3F75DCC9]).view(np.float32)
b = np.uint32([0xBF6F7CEE, 0xBF3106DA, 0x3FDCBB70, 0xBF35B25D]).view(np.float32)
every_order = np.array(list(itertools.permutations([1e-10, -1e-10, 1e-5, -1e-5, 1e-2, -1e-2, 1, -1])))
spikes = np.array([1, 1e100, 1, -1e100])
halves = fpsim.generate("uniform", 20_000, format="binary16")

ROWS = [
    ("harmonic series, bfloat16", "5.0625 at 65", harmonic("bfloat16", 100)),
    ("harmonic series, binary16", "7.0859375 at 513", harmonic("binary16", 1000)),
    ("harmonic series, binary32", "15.403683 at 2097152", harmonic("binary32", 2_200_000)),
    ("NVIDIA's dot product, unfused", "0x3d653510", hex(fpsim.dot(a, b, fma=False).bits)),
    ("NVIDIA's dot product, fused", "0x3d653501", hex(fpsim.dot(a, b).bits)),
    ("NVIDIA's dot product, in pairs", "0x3d653500", hex(fpsim.dot(a, b, order="pairwise").bits)),
    ("V100: 4 x 2^-24 + (1 - 2^-24)", 1 + 2.0**-23, tensor_core([2.0**-12] * 4, 1 - 2.0**-24, "v100")),
    ("V100: 4 x 2^-24 + 1", 1.0, tensor_core([2.0**-12] * 4, 1, "v100")),
    ("V100: 1 - (1 - 2^-24)", 2.0**-23, tensor_core([1], 2.0**-24 - 1, "v100")),
    ("A100: 1 - (1 - 2^-24)", 2.0**-24, tensor_core([1], 2.0**-24 - 1, "a100")),
    ("distinct sums of 8 numbers", 275, len(np.unique(fpsim.reduce(every_order, axis=1).value))),
    ("1 + 1e100 + 1 - 1e100, Kahan", 0.0, float(fpsim.reduce(spikes, order="kahan").value)),
    ("the same, Neumaier", 2.0, float(fpsim.reduce(spikes, order="neumaier").value)),
    ("a million copies of 0.1", "0x47c52f2c", hex(fpsim.reduce(fpsim.generate("const:0.1", 10**6)).bits)),
    ("20,000 uniform binary16 values", 2048.0, float(fpsim.reduce(halves, arithmetic="binary16").value)),
]

if __name__ == "__main__":
    print(f"{'':32}{'published':26}fpsim")
    for name, published, simulated in ROWS:
        print(f"{name:32}{published!s:26}{simulated!s:26}{'same' if published == simulated else 'DIFFERENT'}")
    runs = fpsim.ensemble(fpsim.reduce, halves, arithmetic=fpsim.Arithmetic("binary16", "stochastic"), seeds=40)
    mean, deviation, exact = runs.values.mean(), runs.values.std(), float(runs.first.exact)
    found = f"{mean:.0f} for {exact:.0f}, deviation {deviation:.0f}"
    print(f"{'the same, stochastic':32}{'unbiased, deviation 160':26}{found}")
