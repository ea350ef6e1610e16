"""`python -m tests.pinned_trainings` pins the digests of the trainings that `fpsim verify` runs.

New pins fail every earlier recording, so they belong only with a change of the reproducible mode's bits.
"""

import json
import sys

from fpsim.torch.reproducing.trainings import train_reproducibly
from fpsim.verify.checks.trainings import NAMES, PINS
from tests.pytorch.reproducing.adversary import adversary


def agreed_digests(name):
    runs = [train_reproducibly(name, "cpu", float64=float64) for float64 in (True, False)]
    with adversary():
        runs.append(train_reproducibly(name, "cpu", float64=True))
    if runs.count(runs[0]) != len(runs):
        sys.exit(f"nothing was pinned: {name} differs between the two ways and the adversary: {runs}")
    return runs[0]


if __name__ == "__main__":
    PINS.write_text(json.dumps({name: agreed_digests(name) for name in NAMES}, indent=2) + "\n")
