"""Measure `fpsim.torch.reproducible` beside native PyTorch, by both ways of computing a product.

    python -m benchmarks.reproducible machines [--work NAME] [--machine NAME] [--aarch64 COMMAND] [--short] [--jobs N]
    python -m benchmarks.reproducible rows
    python -m benchmarks.reproducible accuracy [--work NAME]
    python -m benchmarks.reproducible speed [--work NAME] [--rounds N]

Each prints a Markdown table, and exits with status 1 if it misses a target. They need the `bench` extra, and `accuracy`
needs `plot` too. distilgpt2, SmolLM2-135M and ResNet-50 come from the Hugging Face Hub. Everything runs on the CPU.
"""

import argparse
import os
import sys

import torch

from benchmarks.reproducible import accuracy, machines, rows, speed, staging, works


def parsed_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True, metavar="PART")

    def part(module, choices=None):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__.splitlines()[0]
        own = parts.add_parser(name, help=summary, description=module.__doc__)
        own.set_defaults(measure=module.measure)
        if choices:
            own.add_argument("--work", dest="works", action="append", choices=choices, help="only this; repeatable")
        return own

    staged = part(machines, works.WORKS)
    staged.add_argument("--machine", dest="machines", action="append", choices=staging.MACHINES, help="likewise")
    staged.add_argument(
        "--aarch64",
        metavar="COMMAND",
        default=os.environ.get("FPSIM_AARCH64_PYTHON"),
        help="what starts an aarch64 Python that has the same packages (default: $FPSIM_AARCH64_PYTHON)",
    )
    staged.add_argument("--short", action="store_true", help="stop every machine as early as the emulated ones")
    staged.add_argument("--jobs", type=int, default=1, help="how many machines run at once")
    part(rows)
    part(accuracy, accuracy.WORKS)
    part(speed, speed.WORKS).add_argument("--rounds", type=int, default=5, help="the best of this many counts")
    return parser.parse_args()


if __name__ == "__main__":
    options = parsed_arguments()
    torch.set_num_threads(1)
    missed = options.measure(options)
    print(*(f"\nMissed: {target}" for target in missed), sep="")
    sys.exit(bool(missed))
