"""Run the `eyepost` command, and read the files that it writes."""

import csv
import os
import subprocess
import sys


def run_cli(*arguments, exit_code=0, env=None, **options):
    """Run `eyepost` in a subprocess; assert that it exits with `exit_code` and prints no traceback."""
    completed_process = subprocess.run(
        [sys.executable, "-m", "eyepost", *map(str, arguments)],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        env=os.environ | (env or {}),
        timeout=1200,
        **options,
    )
    assert "Traceback" not in completed_process.stderr, completed_process.stderr
    assert completed_process.returncode == exit_code, completed_process.stderr + completed_process.stdout
    return completed_process


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
