"""Detect drift: recent photos that differ from the model's training sources, or from this device's earlier photos."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

Drift = Literal["unfamiliar", "changed", "retakes", "referrals"]
Appearance = Mapping[str, float]

RECENT_WINDOW_SIZE, EARLIER_WINDOW_SIZE = 60, 240
_MIN_SAMPLE_COUNT = 30
_MAX_BASELINE_DISTANCE, _MAX_WINDOW_DISTANCE = 1.3, 2.0  # in standard deviations of the features' medians
_MIN_STD = 0.03
# A rate must exceed both. The margin is wide because one patient's photos are not independent.
_MIN_RATE_DIFFERENCE, _MIN_RATE_Z_SCORE = 0.25, 4.5


class DriftSample(NamedTuple):
    appearance: Appearance | None
    retake: bool
    refer: bool | None


class DriftBaseline(msgspec.Struct, frozen=True):
    """Reference statistics of one camera's photos."""

    # The median and a robust standard deviation of each appearance feature.
    feature_statistics: dict[str, tuple[float, float]] = msgspec.field(name="traits")
    retake_rate: float | None = None
    referral_rate: float | None = None  # among graded photos


def compute_baseline(
    appearances: Iterable[Appearance | None], samples: Sequence[DriftSample] = ()
) -> DriftBaseline | None:
    """Return the statistics of `appearances` and the rates in `samples`; None below `_MIN_SAMPLE_COUNT`."""
    if len(feature_rows := [appearance for appearance in appearances if appearance]) < _MIN_SAMPLE_COUNT:
        return None
    feature_statistics = {}
    for name in feature_rows[0]:
        lower_decile, *_, median, _, _, _, upper_decile = statistics.quantiles(
            [features.get(name, 0) for features in feature_rows], n=10
        )
        feature_statistics[name] = round(median, 4), round(max(_MIN_STD, (upper_decile - lower_decile) / 2.56), 4)
    return update_rates(DriftBaseline(feature_statistics), samples)


def update_rates(baseline: DriftBaseline, samples: Sequence[DriftSample]) -> DriftBaseline:
    """Return `baseline` with the retake and referral rates of `samples`."""
    return DriftBaseline(
        baseline.feature_statistics, _compute_rate(_list_retakes(samples)), _compute_rate(_list_referrals(samples))
    )


def compute_distance(baseline: DriftBaseline, reference: DriftBaseline) -> float:
    """Return the Euclidean distance between the feature medians, in standard deviations of `reference`."""
    shared_features = baseline.feature_statistics.keys() & reference.feature_statistics.keys()
    return math.hypot(
        *(
            (baseline.feature_statistics[name][0] - reference.feature_statistics[name][0])
            / reference.feature_statistics[name][1]
            for name in shared_features
        )
    )


def find_drift(newest_first: Sequence[DriftSample], baselines: Sequence[DriftBaseline]) -> list[Drift]:
    """Compare the recent window of `newest_first` with `baselines` and with the earlier window."""
    recent, earlier = (
        newest_first[:RECENT_WINDOW_SIZE],
        newest_first[RECENT_WINDOW_SIZE : RECENT_WINDOW_SIZE + EARLIER_WINDOW_SIZE],
    )
    recent_baseline, earlier_baseline = (
        compute_baseline(sample.appearance for sample in samples) for samples in (recent, earlier)
    )
    retakes, referrals, earlier_referrals = _list_retakes(recent), _list_referrals(recent), _list_referrals(earlier)
    # A clinic sees less disease than a training set holds, so only a rate above every baseline's is drift.
    max_retake_rate = max(
        (baseline.retake_rate for baseline in baselines if baseline.retake_rate is not None), default=1
    )
    max_referral_rate = max(
        (baseline.referral_rate for baseline in baselines if baseline.referral_rate is not None), default=1
    )
    detections: dict[Drift, object] = {
        "unfamiliar": recent_baseline
        and baselines
        and min(compute_distance(recent_baseline, baseline) for baseline in baselines) > _MAX_BASELINE_DISTANCE,
        "changed": recent_baseline
        and earlier_baseline
        and compute_distance(recent_baseline, earlier_baseline) > _MAX_WINDOW_DISTANCE,
        "retakes": _exceeds_rate(retakes, max_retake_rate) or _has_rate_risen(_list_retakes(earlier), retakes),
        "referrals": _exceeds_rate(referrals, max_referral_rate)
        or _has_rate_risen(earlier_referrals, referrals)
        or _has_rate_risen(referrals, earlier_referrals),
    }
    return [drift for drift, is_detected in detections.items() if is_detected]


def _list_retakes(samples: Sequence[DriftSample]) -> list[bool]:
    return [sample.retake for sample in samples]


def _list_referrals(samples: Sequence[DriftSample]) -> list[bool]:
    return [sample.refer for sample in samples if sample.refer is not None]


def _compute_rate(events: Sequence[bool]) -> float | None:
    return round(sum(events) / len(events), 4) if len(events) >= _MIN_SAMPLE_COUNT else None


def _exceeds_rate(events: Sequence[bool], expected_rate: float, expected_sample_count: float = math.inf) -> bool:
    if (rate := _compute_rate(events)) is None:
        return False
    pooled_rate = (rate + expected_rate) / 2
    standard_error = math.sqrt(pooled_rate * (1 - pooled_rate) * (1 / len(events) + 1 / expected_sample_count))
    return rate - expected_rate > max(_MIN_RATE_DIFFERENCE, _MIN_RATE_Z_SCORE * standard_error)


def _has_rate_risen(before: Sequence[bool], after: Sequence[bool]) -> bool:
    return (rate := _compute_rate(before)) is not None and _exceeds_rate(after, rate, len(before))
