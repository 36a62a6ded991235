"""Run benchmarks, and print their results as Markdown tables.

Each case has a process of its own, so that its first call really is the first.
"""

import argparse
import importlib
import json
import subprocess
import sys

SPEED = [
    "analyses",
    "bias",
    "bootstrap",
    "families",
    "fits",
    "lasso",
    "many",
    "mixed_waits",
    "priors",
    "process",
    "reading",
    "scaling",
    "several_factors",
    "smooths",
    "sparse",
    "stream",
    "waits",
]
SUITES = [
    *SPEED,
    "features",
    "results",
    "scoreboard",
    "coverage",
    "family_coverage",
    "prior_coverage",
    "smooth_coverage",
    "checks",
]


def run_case(suite, case):
    command = [sys.executable, "-m", "benchmarks", suite, "--case", case, "--here"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {SUITES}; by default those of speed")
    parser.add_argument("--case", help="only the cases whose name starts with this")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")

    for suite in arguments.suites or SPEED:
        module = importlib.import_module(f"benchmarks.{suite}")
        if arguments.here:
            print(json.dumps(module.CASES[arguments.case]()))
            continue
        print(f"\n## {suite}\n", flush=True)
        header = None
        usual = getattr(module, "USUAL", "")
        for case in (name for name in module.CASES if name.startswith(arguments.case or usual)):
            result = run_case(suite, case)
            for row in result if isinstance(result, list) else [result]:
                row = {"case": case} | row
                if list(row) != header:
                    print("\n" * (header is not None) + f"| {' | '.join(row)} |")
                    print("|" + " --- |" * len(row))
                    header = list(row)
                print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


main()
