import json
from pathlib import Path
from typing import Any

import click

from eyepost.commands import backend_option, bundle_option, json_option, threads_option

_COUNT = click.IntRange(10, 10**6)


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(exists=True))
@click.option(
    "--repeats",
    "repeat_count",
    type=click.IntRange(1, 1000),
    default=9,
    help="Times to run each stage; the median counts.",
)
@click.option("--open-parts", is_flag=True, help="Also time a pipeline of open parts; needs the 'open-parts' extra.")
@click.option("--daemon", is_flag=True, help="Also time a running appliance, by folder, DICOM and upload.")
@click.option(
    "--folder",
    "directory_photo_count",
    type=_COUNT,
    metavar="N",
    help="Also time starting up, and grading a directory of N photos.",
)
@click.option(
    "--soak", "soak_photo_count", type=_COUNT, metavar="N", help="Also follow an appliance's memory over N photos."
)
@click.option(
    "--stored",
    "stored_photo_count",
    type=_COUNT,
    metavar="N",
    help="Also time an appliance that holds N photos already.",
)
@click.option(
    "--backlog",
    "backlog_photo_count",
    type=_COUNT,
    metavar="N",
    help="Also time a live photo during a backlog of N photos, an export, a backup and a bundle install.",
)
@click.option(
    "--export",
    "export_photo_count",
    type=_COUNT,
    metavar="N",
    help="Also measure the peak memory of exporting and merging N photos' results.",
)
@bundle_option
@backend_option
@threads_option
@json_option
def bench(
    paths: tuple[str, ...],
    repeat_count: int,
    open_parts: bool,
    daemon: bool,
    directory_photo_count: int | None,
    soak_photo_count: int | None,
    stored_photo_count: int | None,
    backlog_photo_count: int | None,
    export_photo_count: int | None,
    bundle: Path | None,
    backend: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Time each stage beside cv2.imread and the plain pipeline.

    Without PATHS it uses a sample photo at 0.3, 3, 12 and 24 megapixels. The parts that start other processes
    always use that photo and the shipped bundle.
    """
    import tempfile

    from eyepost.benchmarks.commands import measure_commands, measure_export_memory
    from eyepost.benchmarks.contention import measure_contention
    from eyepost.benchmarks.daemon import measure_daemon, measure_soak
    from eyepost.benchmarks.processor import describe_processor
    from eyepost.benchmarks.scale import measure_scale
    from eyepost.benchmarks.stages import StageBenchmark, compute_medians, write_sample_files
    from eyepost.errors import EyepostError
    from eyepost.inference.batch import find_photos

    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        files = list(map(Path, find_photos(paths))) if paths else write_sample_files(work_directory)
        if not files:
            raise EyepostError(f"There are no photos in {', '.join(paths)}.")
        with StageBenchmark(bundle, backend, threads, open_parts) as stages:
            rows = [stages.measure_photo(file, repeat_count) for file in files]
        metrics = measure_daemon(work_directory, 4 * repeat_count) if daemon else {}
        metrics |= (
            measure_commands(work_directory, repeat_count, directory_photo_count) if directory_photo_count else {}
        )
        metrics |= measure_soak(work_directory, soak_photo_count) if soak_photo_count else {}
        metrics |= measure_scale(work_directory, stored_photo_count, 4 * repeat_count) if stored_photo_count else {}
        if backlog_photo_count:
            metrics |= measure_contention(work_directory, backlog_photo_count, 4 * repeat_count)
        if export_photo_count:
            metrics |= measure_export_memory(work_directory, export_photo_count)
    model, backend_name = stages.screener.bundle.id, stages.screener.backend.name
    processor, medians = describe_processor(), compute_medians(rows)
    if as_json:
        report = {"model": model, "backend": backend_name, "processor": processor}
        click.echo(json.dumps(report | {"photos": rows, "medians": medians, "figures": metrics}))
        return
    click.echo(f"{model} on {backend_name}; {processor}. Median milliseconds of {repeat_count} runs.")
    _print_table([*rows, {"file": "median", **medians}] if paths and len(rows) > 1 else rows)
    for name, value in metrics.items():
        click.echo(f"{name}: {value:.2f}")


def _print_table(rows: list[dict[str, Any]]) -> None:
    widths = {name: max(8, len(name) + 2) for row in rows for name in row if name != "file"}
    click.echo(f"{'file':24}" + "".join(f"{name:>{width}}" for name, width in widths.items()))
    for row in rows:
        cells = (f"{row[name]:.{2 if '/' in name else 1}f}" if name in row else "-" for name in widths)
        click.echo(f"{row['file'][-24:]:24}" + "".join(map(str.rjust, cells, widths.values())))
