import json
import sys
from collections import Counter
from pathlib import Path

import click

from eyepost.commands import OUTPUT_DIRECTORY, backend_option, bundle_option, threads_option
from eyepost.errors import EyepostError
from eyepost.result import ANSWERS, Answer, Result, classify_answer

_VERDICTS: dict[Answer, str] = {"clear": "no referral", "uncertain": "UNCERTAIN", "refer": "REFER"}


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@click.option("--grade-all", is_flag=True, help="For studies: also grade the photos that should be retaken.")
@click.option(
    "--overlay", type=OUTPUT_DIRECTORY, help="Draw each photo's lesion marks and heat map into this directory."
)
@bundle_option
@backend_option
@threads_option
def grade(
    paths: tuple[str, ...],
    as_json: bool,
    grade_all: bool,
    overlay: Path | None,
    bundle: Path | None,
    backend: str,
    threads: int | None,
) -> None:
    """Grade photos, or directories of them (JPEG, PNG, TIFF, BMP, WebP, JPEG 2000, DICOM)."""
    from tqdm import tqdm

    from eyepost.inference.batch import find_photos, grade_files

    files = find_photos(paths)
    if not files:
        raise EyepostError(f"There are no photos in {', '.join(paths)}.")
    width, unreadable_count = min(60, max(4, *map(len, files))), 0
    answer_counts: Counter[Answer] = Counter()
    results = tqdm(
        grade_files(files, bundle, backend, threads, grade_all),
        total=len(files),
        unit="photo",
        leave=False,
        disable=None,
    )
    for index, (result, file) in enumerate(zip(results, files, strict=True)):
        if not as_json and index == 0:
            tqdm.write(f"{'File':{width}}  Eye    Verdict     Grade  P(refer)  Macula     ms  Note")
        tqdm.write(json.dumps(result.to_dict()) if as_json else _format_row(result, width))
        sys.stdout.flush()
        unreadable_count += result.status == "unreadable"
        if result.status == "graded":
            answer_counts[classify_answer(result.refer, result.uncertain)] += 1
        if overlay and (result.refer is not None or result.heat):
            _write_overlay(Path(file), result, overlay)
    if not as_json and len(files) > 1:
        click.echo(_format_summary(answer_counts, len(files)), err=True)
    sys.exit(1 if unreadable_count else 0)


def _format_summary(answer_counts: Counter[Answer], photo_count: int) -> str:
    graded_count = answer_counts.total()
    fractions = ", ".join(
        f"{answer_counts[answer]} {answer} ({answer_counts[answer] / graded_count:.0%})"
        for answer in (ANSWERS if graded_count else ())
    )
    return f"Graded {graded_count} of {photo_count} photos" + (f": {fractions}." if fractions else ".")


def _format_note(result: Result) -> str:
    if result.message:
        return result.message
    if result.uncertain:
        return "Take one more photo of this eye; without one, refer."
    if "other_disease" in result.referral_reasons:
        return "Signs of retinal disease other than diabetic retinopathy."
    return "" if result.macula_in_view else "The macula is not in view, so this photo cannot clear the eye."


def _format_row(result: Result, width: int) -> str:
    verdict = result.status.replace("_", " ")
    if result.status == "graded":
        verdict = _VERDICTS[classify_answer(result.refer, result.uncertain)]
    levels = "-".join(map(str, dict.fromkeys(result.grade_range or "-")))
    probability = "-" if result.p_referable is None else f"{result.p_referable:.2f}"
    risk = "-" if result.macular_risk is None else f"risk {result.macular_risk}"
    name = "".join(character if character.isprintable() else "?" for character in result.file)
    cells = f"{result.eye or '-':5}  {verdict:11} {levels:5}  {probability:8}  {risk:6}  {result.ms.total:5.0f}"
    return f"{name:{width}}  {cells}  {_format_note(result)}".rstrip()


def _write_overlay(file: Path, result: Result, directory: Path) -> None:
    import itertools

    import cv2

    from eyepost.imaging.decode import read_photo
    from eyepost.imaging.lesion_annotations import draw_evidence

    directory.mkdir(parents=True, exist_ok=True)
    # Two directories may hold the same name, and the overlay directory may hold the photos: overwrite nothing.
    suffixes = itertools.chain([""], (f"-{index}" for index in itertools.count(2)))
    target = next(path for suffix in suffixes if not (path := directory / f"{file.stem}.marks{suffix}.jpg").exists())
    target.write_bytes(cv2.imencode(".jpg", draw_evidence(read_photo(file, 1000), result))[1].tobytes())
