"""Stratified sampling of a calibration set over grade, quality, brightness and camera."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
from tqdm import tqdm

from eyepost.errors import EyepostError, UnreadableError
from eyepost.imaging import formats
from eyepost.imaging.fundus_image import load_fundus_image
from eyepost.inference.batch import find_photos, parallel_map
from eyepost_calibration.datasets.labels import Label, is_test_set_name, read_labels
from eyepost_calibration.datasets.quality_labels import get_gradability

log = logging.getLogger(__name__)

STRATA = ("grade", "quality", "brightness", "camera")
_OVERSAMPLING_FACTOR = 8  # photos decoded for each one selected


class CalibrationSample(msgspec.Struct, frozen=True):
    """One calibration photo, with its hash and strata, as stored in a calibration file."""

    file: str
    sha256: str
    grade: int | None
    quality: str | None
    brightness: str
    camera: str

    def get_strata(self) -> list[tuple[str, object]]:
        """Return a (stratum name, value) pair for each of `STRATA`."""
        return [(stratum, getattr(self, stratum)) for stratum in STRATA]


def list_candidates(source: Path, photo_directory: Path | None = None) -> list[Label]:
    """Return the photos of the label file or directory `source`, excluding every test split."""
    if not source.is_dir():
        return [label for label in read_labels(source, photo_directory) if label.split != "test"]
    source = source.resolve()
    # Label files above or inside the directory give the split of its photos.
    label_files = [
        label_file for label_file in (source.parent / "labels.csv", *source.rglob("labels.csv")) if label_file.is_file()
    ]
    labels_by_path = {label.path.resolve(): label for label_file in label_files for label in read_labels(label_file)}
    paths = [
        path
        for path in map(Path, find_photos([str(source)]))
        if not any(map(is_test_set_name, path.relative_to(source.parent).parts[:-1]))
    ]
    if any(path.resolve() in labels_by_path for path in paths):
        labels = [labels_by_path[path.resolve()] for path in paths if path.resolve() in labels_by_path]
        return [label for label in labels if label.split != "test"]
    return [Label(path, source.name) for path in paths]


def select_calibration_set(labels: Sequence[Label], count: int) -> list[CalibrationSample]:
    """Select up to `count` distinct fundus photos, greedily taking the one whose strata are least represented.

    The selection is deterministic. Raises `EyepostError` if `labels` holds no fundus photo.
    """
    # Validation photos evaluate the quantized network, so they calibrate it only if there are no others.
    pool = [label for label in labels if label.split == "train"] or list(labels)
    pool.sort(key=lambda label: hashlib.sha256(label.path.name.encode()).digest())
    group_counts: Counter[object] = Counter()

    def get_round_robin_rank(label: Label) -> int:
        group_counts[key := (label.source, label.grade, _get_quality_stratum(label))] += 1
        return group_counts[key]

    shortlist = sorted(pool, key=get_round_robin_rank)[: count * _OVERSAMPLING_FACTOR]
    measured = tqdm(
        parallel_map(_measure_sample, shortlist), "Measuring", len(shortlist), leave=False, unit="photo", disable=None
    )
    remaining = list({sample.sha256: sample for sample in measured if sample}.values())
    if not remaining:
        raise EyepostError("There is no fundus photo to calibrate on. Photos in a test split are never used.")
    selected: list[CalibrationSample] = []
    stratum_counts: Counter[tuple[str, object]] = Counter()
    while remaining and len(selected) < count:
        selected.append(
            best := min(remaining, key=lambda sample: sum(stratum_counts[stratum] for stratum in sample.get_strata()))
        )
        remaining.remove(best)
        stratum_counts.update(best.get_strata())
    return selected


def _get_quality_stratum(label: Label) -> str | None:
    gradability = get_gradability(label)
    return None if gradability is None else "good" if gradability > 0.85 else "fair" if gradability > 0.4 else "poor"


def _measure_sample(label: Label) -> CalibrationSample | None:
    try:
        content = formats.read_file(label.path)
        fundus_image = load_fundus_image(content)
    except UnreadableError as error:
        log.warning("%s is left out: %s", label.path, error)
        return None
    if not fundus_image.image_metrics.has_round_field:
        return None
    brightness = (
        "dark"
        if fundus_image.image_metrics.brightness < 100
        else "middling"
        if fundus_image.image_metrics.brightness < 170
        else "bright"
    )
    height, width = fundus_image.photo.shape[:2]  # the aspect ratio distinguishes cameras where no label does
    camera = f"{label.source} {width / height:.1f}:1"
    return CalibrationSample(
        str(label.path.resolve()),
        hashlib.sha256(content).hexdigest(),
        label.grade,
        _get_quality_stratum(label),
        brightness,
        camera,
    )
