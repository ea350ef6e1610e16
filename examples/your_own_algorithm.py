"""Test a new summation algorithm in ten lines: here, pairwise summation that also adds up its errors."""

import numpy as np

import fpsim


def compensated_pairwise(x):
    lost = 0
    while len(x) > 1:
        a, b = x[0 : len(x) - 1 : 2], x[1::2]
        total = a + b
        lost = lost + ((a - (total - (total - a))) + (b - (total - a))).sum(order="pairwise")
        x = np.concatenate([total, x[2 * len(total) :]])
    return x[0] + lost


if __name__ == "__main__":
    study = fpsim.sweep("1e2:1e4", order=["sequential", "pairwise", compensated_pairwise], format="bfloat16", runs=8)
    for fit in study.growth:
        worst = max(abs(row["ulps"]) for row in study.series[fit.label])
        print(f"{fit.label:21} error grows like n^{fit.absolute:.2f}; at worst {worst:,.1f} ULPs")
