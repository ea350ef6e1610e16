"""Count the hashes that each work gives on the staged machines.

The target is one hash for each work, over all machines and both ways. Each machine is a process of its own.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.reproducible.common import NATIVE, REPRODUCIBLE, ROOT, WAYS, print_table
from benchmarks.reproducible.staging import MACHINES
from benchmarks.reproducible.works import WORKS


def report_of(name, works, python, short):
    """What a machine's process reports, or None if it fails. Its progress and its errors go to standard error."""
    machine = MACHINES[name]
    settings = dict(setting.split("=") for setting in machine.environment)
    # Threads that spin while they wait would starve each other on a machine with fewer cores.
    settings |= {"OMP_NUM_THREADS": str(machine.threads), "OMP_WAIT_POLICY": "passive", "MKL_DYNAMIC": "false"}
    length = "short" if short or machine.emulated else "whole"
    command = [*python, "-m", "benchmarks.reproducible.staging", name, length, *works]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def count_hashes(runs):
    """Runs count once if they agree at every stage. So does a short run that is the start of a longer one."""
    distinct = []
    for run in sorted(runs, key=len, reverse=True):
        if not any(other[: len(run)] == run for other in distinct):
            distinct.append(run)
    return len(distinct)


def cell(run, first):
    """The last digest of a run. A short one is compared with the same stage of the first machine's."""
    stage, digest = run[-1]
    if len(run) >= len(first):
        return f"`{digest}`"
    return f"`{digest}`, {'as' if run == first[: len(run)] else 'unlike'} the first row after {stage}"


def print_work(work, reports):
    """Print one work's table, and return how many hashes it gave in the mode."""
    runs = {name: report["runs"][work] for name, report in reports.items()}
    first = next(iter(runs.values()))
    print(f"\n**{work}**: {WORKS[work].description}. Digests after {first[NATIVE][-1][0]}, unless noted.\n")
    rows = [
        [MACHINES[name].description, reports[name]["build"], *(cell(own[way], first[way]) for way in WAYS)]
        for name, own in runs.items()
    ]
    print_table(["Machine", "PyTorch", *map(str.capitalize, WAYS)], rows)
    native = count_hashes(own[NATIVE] for own in runs.values())
    hashes = count_hashes(own[way] for own in runs.values() for way in REPRODUCIBLE)
    print(f"\nMachines: {len(runs)}. Native hashes: {native}. Reproducible hashes, over both ways: {hashes}.")
    return hashes


def measure(options):
    works = options.works or list(WORKS)
    pythons = {name: [sys.executable] for name in MACHINES if name in (options.machines or MACHINES)}
    if "aarch64" in pythons and options.aarch64:
        pythons["aarch64"] = shlex.split(options.aarch64)
    elif pythons.pop("aarch64", None):
        print("aarch64 was not run: give --aarch64.")
    with ThreadPoolExecutor(options.jobs) as pool:
        made = pool.map(lambda name: report_of(name, works, pythons[name], options.short), pythons)
        reports = dict(zip(pythons, made, strict=True))
    missed = [f"the machine {name} failed" for name, report in reports.items() if report is None]
    reports = {name: report for name, report in reports.items() if report is not None}
    if not reports:
        return [*missed, "no machine ran"]
    return missed + [f"{work} gave {hashes} hashes" for work in works if (hashes := print_work(work, reports)) > 1]
