from pathlib import Path

import click

from eyepost.commands import OUTPUT_DIRECTORY
from eyepost.commands.passphrase import find_exports, make_archive_opener, passphrases_option
from eyepost.errors import EyepostError


@click.command()
@click.argument("exports", metavar="EXPORT...", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option(
    "--out",
    "output_directory",
    type=OUTPUT_DIRECTORY,
    required=True,
    help="The directory for the joined tables, which are not encrypted.",
)
@passphrases_option
def merge(exports: tuple[Path, ...], output_directory: Path, passphrase_files: tuple[Path, ...]) -> None:
    """Join many posts' exports into one referral list.

    Each EXPORT is an export's directory, or any directory above some.
    """
    from eyepost.exports.archive import MANIFEST
    from eyepost.exports.formats.summary import list_referrals, summarize_sites
    from eyepost.exports.merging import ExportMerger, write_merged

    if (output_directory / MANIFEST).exists():
        raise EyepostError(
            f"{output_directory} is itself an export, whose tables would be overwritten. Give another --out."
        )
    directories, errors, merger = [], [], ExportMerger()
    for path in exports:
        try:
            directories += find_exports([path])
        except EyepostError as error:
            errors.append(str(error))
    open_archive = make_archive_opener(directories, passphrase_files)
    for directory in dict.fromkeys(directories):
        try:
            merger.add_archive(open_archive(directory))
        except EyepostError as error:
            errors.append(str(error))
        except OSError as error:
            errors.append(f"{directory} cannot be read: {error.strerror}.")
    for message in errors:
        click.echo(f"Left out: {message}", err=True)
    if errors and not merger:
        raise EyepostError("No export could be read, so nothing was written.")
    write_merged(records := merger.merge_records(), output_directory)
    click.echo(
        f"Wrote {output_directory}. Posts: {len(summarize_sites(records))}. Visits: {len(records.visits)}. "
        f"Referrals: {len(list_referrals(records))}."
    )
    if conflict_count := sum(visit.conflict for visit in records.visits):
        click.echo(f"Visits whose records conflict: {conflict_count}. Each has its worse outcome; see summary.html.")
    if errors:
        raise EyepostError(f"The merged files are incomplete. Exports left out: {len(errors)}.")
