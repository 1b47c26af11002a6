"""One module for each built-in subcommand, and the options that they share."""

from pathlib import Path

import click

from eyepost.backend_names import BACKEND_NAMES

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
INPUT_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_DIRECTORY = click.Path(file_okay=False, path_type=Path)

bundle_option = click.option("--bundle", type=INPUT_FILE, help="A model bundle, in place of the shipped one.")
backend_option = click.option(
    "--backend", type=click.Choice(BACKEND_NAMES), default="auto", help="What runs the networks."
)
threads_option = click.option("--threads", type=click.IntRange(1, 256), help="CPU threads; all cores if not given.")
config_option = click.option("--config", "config_file", type=INPUT_FILE, help="The site's settings, in TOML.")
data_option = click.option(
    "--data", "data_directory", type=OUTPUT_DIRECTORY, required=True, help="The appliance's data directory."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
