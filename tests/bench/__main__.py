"""Runs the release binaries beside their baselines, and prints one table. See `make bench`."""

import argparse
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench import cold, opentofu, scale
from bench.report import Row, table
from harness.tools import MissingToolError

GROUPS = ("cold", "tofu", "issuers", "identities")


def main() -> None:
    parser = argparse.ArgumentParser("bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--issuers", type=int, default=1000, help="the larger sweep; from 200")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group {', '.join(unknown)}: choose from {', '.join(GROUPS)}")
    if options.issuers < 200:
        parser.error("--issuers must be 200 or more")
    if sys.platform != "linux":
        parser.error("the functions' binaries run only on Linux")
    # Unwinding stops the emulator.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    measures = {
        "cold": cold.measure(),
        "tofu": opentofu.measure(),
        "issuers": scale.issuers(options.issuers),
        "identities": scale.identities(),
    }
    heading = _machine()
    rows: list[Row] = []
    try:
        for group in options.groups or GROUPS:
            rows += _run(group, measures[group])
    finally:
        print(f"\n{heading}\n\n{table(rows)}\n")
        print("AWS is an emulator on loopback here, so no figure includes AWS's own latency.")


def _run(group: str, measure: Iterator[Row]) -> list[Row]:
    print(f"measuring {group}", file=sys.stderr)
    started, rows = time.monotonic(), []
    try:
        for row in measure:
            print(f"  {row.measure}: {row.result}", file=sys.stderr)
            rows.append(row)
    except MissingToolError as missing:
        rows.append(Row(f"SKIPPED: {group}", str(missing)))
    print(f"  took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return rows


def _machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{os.cpu_count()} cores of {models[0] if models else os.uname().machine}"
    python = ".".join(map(str, sys.version_info[:2]))
    return f"{cores}, Python {python}, load average {os.getloadavg()[0]:.2f} at the start"


if __name__ == "__main__":
    main()
