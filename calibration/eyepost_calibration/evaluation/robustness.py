"""Robustness: how often a label-preserving perturbation of a photo changes its decision."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
from tqdm import tqdm

from eyepost.array_types import ImageArray
from eyepost.imaging.decode import read_photo
from eyepost.inference.batch import parallel_map
from eyepost.inference.screener import Screener
from eyepost.result import Result, classify_answer
from eyepost_calibration.evaluation.evaluator import EvaluationSample
from eyepost_calibration.evaluation.metrics import Metrics, compute_fractions


def _resize_to_megapixels(photo: ImageArray, megapixels: float) -> ImageArray:
    scale = (1e6 * megapixels / (photo.shape[0] * photo.shape[1])) ** 0.5
    return cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


_PERTURBATIONS: dict[
    str, tuple[Callable[[ImageArray], ImageArray], int]
] = {  # with the JPEG quality that each is saved at
    "mirrored": (lambda photo: cv2.flip(photo, 1), 98),
    "1 megapixel": (lambda photo: _resize_to_megapixels(photo, 1), 98),
    "24 megapixels": (lambda photo: _resize_to_megapixels(photo, 24), 95),
    "JPEG quality 75": (lambda photo: photo, 75),
    "20% more light": (lambda photo: cv2.convertScaleAbs(photo, alpha=1.2), 98),
    "20% less light": (lambda photo: cv2.convertScaleAbs(photo, alpha=0.8), 98),
}


def compute_robustness_metrics(samples: Sequence[EvaluationSample], screener: Screener) -> dict[str, Metrics]:
    """For each perturbation, return the fractions of the graded `samples` whose result it changes.

    `flipped`: `refer` changes. `clear_to_refer`, `refer_to_clear` and their sum `reversed`: the answer crosses the
    whole uncertain band. `refused`: the photo is no longer graded.
    """
    graded = [sample for sample in samples if sample.result.status == "graded"]

    def grade_perturbed_photos(sample: EvaluationSample) -> list[Result]:
        photo, results = read_photo(sample.label.path), []
        with tempfile.TemporaryDirectory() as directory:
            for perturb, quality in _PERTURBATIONS.values():
                cv2.imwrite(
                    str(path := Path(directory) / "photo.jpg"), perturb(photo), [cv2.IMWRITE_JPEG_QUALITY, quality]
                )
                results.append(screener.grade(path, grade_all=True))
        return results

    rows = list(
        tqdm(
            parallel_map(grade_perturbed_photos, graded),
            "Steadiness",
            len(graded),
            leave=False,
            unit="photo",
            disable=None,
        )
    )
    metrics = {}
    for column, name in enumerate(_PERTURBATIONS):
        pairs = [(sample.result, row[column]) for sample, row in zip(graded, rows, strict=True)]
        transitions = Counter(
            (classify_answer(before.refer, before.uncertain), classify_answer(after.refer, after.uncertain))
            for before, after in pairs
            if after.refer is not None
        )
        counts = {
            "flipped": sum(after.refer not in (None, before.refer) for before, after in pairs),
            "clear_to_refer": transitions["clear", "refer"],
            "refer_to_clear": transitions["refer", "clear"],
            "reversed": transitions["clear", "refer"] + transitions["refer", "clear"],
            "refused": sum(after.status != "graded" for _, after in pairs),
        }
        metrics[name] = compute_fractions(counts, counts, len(pairs))
    return metrics
