import json
import sys
from pathlib import Path

import click

from eyepost.commands import OUTPUT_DIRECTORY, config_option, json_option


@click.command()
@click.option("--data", "data_directory", type=OUTPUT_DIRECTORY, help="Also check this data directory.")
@click.option("--inbox", type=OUTPUT_DIRECTORY, help="Also check this inbox directory.")
@config_option
@json_option
def doctor(data_directory: Path | None, inbox: Path | None, config_file: Path | None, as_json: bool) -> None:
    """Check this device, and say how to fix what is wrong.

    If a service is running on the data directory (by default /var/lib/eyepost), its backend and alerts are reported.
    The report holds no patient data, so it can be sent back.
    """
    from eyepost.checks.runner import run_checks

    checks = []
    for check in run_checks(data_directory, inbox, config_file):
        checks.append(check)
        if not as_json:
            click.echo(
                f"{check.level:5} {check.name:15} {check.detail}" + (f"\n{'':21} Fix: {check.fix}" if check.fix else "")
            )
    if as_json:
        click.echo(
            json.dumps(
                {"ok": all(check.level != "FAIL" for check in checks), "checks": [check._asdict() for check in checks]}
            )
        )
    sys.exit(any(check.level == "FAIL" for check in checks))
