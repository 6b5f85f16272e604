"""`tokeneng export` against `cp`, and how fast the command starts."""

import os
import re
import shutil
import subprocess
import sys

from . import models
from .timing import medians, print_table, seconds

# The peak is read from inside the process, since a child's own counters start at its parent's size.
MEASURED = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def measure(command):
    """A command's seconds and peak megabytes (on Linux). A command that starts with a module's name runs it."""
    if command[0] != "cp":
        command = [sys.executable, "-c", MEASURED, *command]
    results = []
    elapsed = seconds(lambda: results.append(subprocess.run(command, check=True, capture_output=True, text=True)))
    peak = re.search(r"VmHWM:\s*(\d+)", results[0].stderr)
    return elapsed, int(peak[1]) / 1e3 if peak else 0


def benchmark(name, work, rounds):
    source, output = models.source(name, work), work / "timed-export"

    def clean_run(command):
        os.sync()
        try:
            return measure(command)
        finally:
            shutil.rmtree(output, ignore_errors=True)

    export = ["tokeneng", "export", "--model", source, "--method", "paint", "--output", output]
    commands = {"cp -r": ["cp", "-r", source, output], "export": export, "export --link": [*export, "--link"]}
    commands |= {"--help": ["tokeneng", "--help"], "list": ["tokeneng", "list"]}
    figures = medians({label: lambda c=command: clean_run(c) for label, command in commands.items()}, rounds)
    rows = [
        [k, f"{t:.2f}", f"{t / figures['cp -r'][0]:.2f}x", f"{m:.0f}" if m else ""] for k, (t, m) in figures.items()
    ]
    print_table(f"{name}: commands", ["", "Seconds", "Time", "Peak memory (MB)"], rows)
