"""Group labelled rows by a property of their label."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from eyepost_calibration.datasets.labels import Label


def group_rows[Value](
    rows: Iterable[tuple[Label, Value]], get_key: Callable[[Label], Hashable]
) -> list[list[tuple[Label, Value]]]:
    """Group `rows` by `get_key(label)`. Groups and their rows keep the order of first occurrence."""
    groups = defaultdict(list)
    for label, value in rows:
        groups[get_key(label)].append((label, value))
    return list(groups.values())


def group_by_source[Value](rows: Iterable[tuple[Label, Value]]) -> list[list[tuple[Label, Value]]]:
    """Group `rows` by dataset or camera."""
    return group_rows(rows, lambda label: label.source)


def group_by_patient[Value](rows: Iterable[tuple[Label, Value]]) -> list[list[tuple[Label, Value]]]:
    """Group `rows` by `Label.patient_key`."""
    return group_rows(rows, lambda label: label.patient_key)


def group_by_eye[Value](rows: Iterable[tuple[Label, Value]]) -> list[list[tuple[Label, Value]]]:
    """Group `rows` by patient and laterality. A photo with no laterality forms its own group."""
    return group_rows(rows, lambda label: (label.patient_key, label.eye or label.path))
