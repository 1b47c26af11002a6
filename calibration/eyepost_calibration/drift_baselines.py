"""Reference statistics of each source's photos, against which an appliance detects drift."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from eyepost.errors import UnreadableError
from eyepost.imaging.fundus_image import read_fundus_image
from eyepost.inference.batch import parallel_map
from eyepost.rules.drift import Appearance, DriftBaseline, DriftSample, compute_baseline
from eyepost_calibration.datasets.labels import Label

_SAMPLE_SIZE = 200


def compute_drift_baselines(
    train_labels: Sequence[Label], held_out_samples: Mapping[str, Sequence[DriftSample]]
) -> dict[str, DriftBaseline]:
    """Return a baseline for each source that has enough photos.

    Image statistics come from up to `_SAMPLE_SIZE` of its `train_labels`. Retake and referral rates come from
    `held_out_samples`, which were not trained on.
    """
    groups = defaultdict(list)
    for label in sorted(train_labels, key=lambda label: zlib.crc32(label.path.name.encode())):
        groups[label.source].append(label)
    baselines = {
        name: compute_baseline(parallel_map(_measure_appearance, labels[:_SAMPLE_SIZE]), held_out_samples.get(name, ()))
        for name, labels in sorted(groups.items())
    }
    return {name: baseline for name, baseline in baselines.items() if baseline}


def _measure_appearance(label: Label) -> Appearance | None:
    with suppress(UnreadableError):
        return read_fundus_image(label.path).image_metrics.appearance
    return None
