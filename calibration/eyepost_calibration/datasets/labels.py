"""Parse label files: each row's photo path, patient, split and ground truth."""

import dataclasses
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from eyepost.errors import EyepostError
from eyepost.inference.batch import find_photos
from eyepost.metadata.filename_parser import parse_filename, strip_suffixes
from eyepost.output_schema import (
    GRADE,
    GRADER_OUTPUTS,
    MACULAR_RISK,
    OTHER_DISEASE,
    GraderOutput,
    derive_referral_reasons,
)
from eyepost_calibration.datasets.tables import TableRow, read_table


def _build_alias_map[Value](groups: Mapping[Value, str]) -> dict[str, Value]:
    return {word: value for value, words in groups.items() for word in words.split()}


_COLUMNS = _build_alias_map(
    {
        "file": "file filename file_name path image image_name image_id id_code photo",
        "patient": "patient patient_id",
        "eye": "eye side laterality",
        **{output.label_column: " ".join(output.label_columns) for output in GRADER_OUTPUTS},
        "gradable": "gradable gradeable",
        "split": "split",
        "source": "source camera",
    }
)
_GRADES = _build_alias_map(
    {
        0: "0 no none normal healthy no_apparent",
        1: "1 mild",
        2: "2 moderate",
        3: "3 severe",
        4: "4 proliferative proliferate pdr",
    }
)
_DME_RISKS = {str(level): level for level in MACULAR_RISK.levels}
_GRADABLE_VALUES = _build_alias_map({0: "0 no n false ungradable", 1: "1 yes y true gradable"})
_BOOLEANS = _build_alias_map({0: "0 no n false", 1: "1 yes y true"})
_EYES = _build_alias_map({"right": "r right od", "left": "l left os"})
_SPLITS = _build_alias_map({"train": "train training", "val": "val valid validation dev", "test": "test testing"})
_MISSING_VALUES = {"", "na", "n_a", "nan", "null", "unknown"}
_VALIDATION_HASH_MODULUS = 7
_MAX_REPORTED_ERRORS = 20


@dataclass(frozen=True)
class Label:
    """One photo's ground truth. `None` means that the label file does not give the value."""

    path: Path
    source: str  # the data set or camera
    split: str = "train"
    patient: str | None = None
    eye: str | None = None
    grade: int | None = None
    dme: int | None = None
    gradable: int | None = None
    cells: dict[str, str] = field(default_factory=dict)  # every column, as text
    label_file: Path | None = None
    other_disease: int | None = None  # 1: retinal disease other than diabetic retinopathy

    def get_level(self, output: GraderOutput) -> int | None:
        """Return the labelled level of `output`."""
        return getattr(self, output.label_column)

    @property
    def is_healthy(self) -> bool:
        """Grade 0, with no oedema or other disease."""
        return self.grade == 0 and not self.dme and not self.other_disease

    @property
    def is_severe(self) -> bool:
        """Grade 3 or 4."""
        return GRADE.is_urgent(self.grade)

    @property
    def needs_no_referral(self) -> bool:
        """Known not to be referable, and with no other disease."""
        return self.referable is False and not self.other_disease

    @property
    def referable(self) -> bool | None:
        """Grade 2 or higher, or oedema risk 2; None if the grade is unknown."""
        return None if self.grade is None else bool(derive_referral_reasons(self.grade, self.dme))

    @property
    def mask_path(self) -> Path | None:
        """The lesion mask: an image whose bit k marks `LESIONS[k]`."""
        return self.label_file.parent / self.cells["mask"] if self.label_file and self.cells.get("mask") else None

    @property
    def patient_key(self) -> str:
        """An ID that is unique across sources. Each photo without a patient ID counts as one patient."""
        return f"{self.source}/{self.patient or self.path}"


def read_labels(path: Path, photo_directory: Path | None = None, require_photos: bool = True) -> list[Label]:
    """Parse the label file at `path`; photo names are relative to `photo_directory`, by default the file's own.

    With `require_photos`, every photo must exist. Invalid rows raise one `EyepostError` that lists them by number. If
    no row is in the `val` split, one `train` patient in seven is moved to it.
    """
    photo_finder = _PhotoFinder(photo_directory or path.parent)
    labels, errors = [], []
    row_by_path: dict[Path, TableRow] = {}
    split_by_patient: dict[str, tuple[str, TableRow]] = {}
    for row in read_table(path, _COLUMNS, "file"):
        try:
            label = _parse_row(path, row, photo_finder if require_photos else None)
            if row_by_path.setdefault(label.path, row) is not row:
                raise ValueError(f"{row.cells['file']} is also in {row_by_path[label.path].location}")
            split, first_row = split_by_patient.setdefault(label.patient_key, (label.split, row))
            if split != label.split:
                raise ValueError(
                    f"patient {label.patient} is in '{label.split}' here and in '{split}' in {first_row.location}"
                )
            labels.append(label)
        except ValueError as error:
            errors.append(f"{path}, {row.location}: {error}")
    if errors:
        overflow_note = [f"and {len(errors) - _MAX_REPORTED_ERRORS} more"] if len(errors) > _MAX_REPORTED_ERRORS else []
        raise EyepostError("\n".join(errors[:_MAX_REPORTED_ERRORS] + overflow_note))
    if not labels:
        raise EyepostError(f"{path} has no rows below its header.")
    return labels if any(label.split == "val" for label in labels) else list(map(_assign_validation_split, labels))


def read_label_files(paths: Iterable[Path], photo_directory: Path | None = None) -> list[Label]:
    """Concatenate `read_labels` of each path."""
    return [label for path in paths for label in read_labels(path, photo_directory)]


def filter_by_split(labels: Sequence[Label], split: str) -> list[Label]:
    """Return the labels in `split`: "train", "val" or "test"."""
    return [label for label in labels if label.split == split]


def is_test_set_name(name: str) -> bool:
    """Return whether a file, sheet or directory `name` denotes a test set, which training and calibration exclude."""
    return bool(re.search(r"(?<![a-z])test(ing|set|labels)?(?![a-z])", name.lower()))


def _parse_row(label_file: Path, row: TableRow, photo_finder: "_PhotoFinder | None") -> Label:
    cells = row.cells
    name = cells.get("file", "").replace("\\", "/")
    if not name:
        raise ValueError("it names no file")
    name_metadata = parse_filename(name)
    is_test_photo = any(map(is_test_set_name, (label_file.stem, row.sheet or "", *Path(name).parts[-2:-1])))
    default_split = "test" if is_test_photo else _SPLITS.get((row.sheet or "").strip().lower(), "train")
    return Label(
        path=photo_finder.find_photo(name) if photo_finder else Path(name),
        source=cells.get("source") or label_file.resolve().parent.name,
        split=_parse_cell(cells, "split", _SPLITS) or default_split,
        patient=cells.get("patient", name_metadata.id_claim.patient_id) or None,
        eye=_parse_cell(cells, "eye", _EYES) or name_metadata.eye,
        grade=_parse_cell(cells, GRADE.label_column, _GRADES),
        dme=_parse_cell(cells, MACULAR_RISK.label_column, _DME_RISKS),
        gradable=_parse_cell(cells, "gradable", _GRADABLE_VALUES),
        cells=cells,
        label_file=label_file,
        other_disease=_parse_cell(cells, OTHER_DISEASE.label_column, _BOOLEANS),
    )


def _parse_cell[Value](cells: Mapping[str, str], column: str, aliases: Mapping[str, Value]) -> Value | None:
    text = cells.get(column, "")
    word = re.sub(r"(?<=[a-z])[\s/_-]+(?=[a-z])", "_", re.sub(r"^\+?0*(\d)([.,]0+)?$", r"\1", text.lower()))
    if word in _MISSING_VALUES or word == "-":
        return None
    word = re.sub(r"(_(non_?proliferative|diabetic|retinopathy|npdr|dr))+$", "", word)
    if word not in aliases:
        raise ValueError(
            f"{text!r} is not a known {column}; use {', '.join(map(str, dict.fromkeys(aliases.values())))}"
        )
    return aliases[word]


def _assign_validation_split(label: Label) -> Label:
    """Move `label` from `train` to `val` by a hash of its patient ID, so that the split is reproducible."""
    is_selected = zlib.crc32((label.patient or label.cells["file"]).encode()) % _VALIDATION_HASH_MODULUS == 0
    return dataclasses.replace(label, split="val") if label.split == "train" and is_selected else label


class _PhotoFinder:
    """Resolves a name exactly; failing that, anywhere below `directory`, ignoring letter case and suffix."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in map(Path, find_photos([str(self._directory)])):
            index[strip_suffixes(path.name).lower()].append(path)
        return index

    def find_photo(self, name: str) -> Path:
        """Return the one photo that matches `name`; raise `ValueError` if there are none or several."""
        if (path := self._directory / name).is_file():
            return path
        expected_suffix = "/" + strip_suffixes(name).lower().removeprefix("./")
        candidates = self._paths_by_stem.get(expected_suffix.rpartition("/")[2], [])
        matches = [
            path for path in candidates if ("/" + strip_suffixes(path.as_posix()).lower()).endswith(expected_suffix)
        ]
        if len(matches) > 1:
            raise ValueError(f"{name} could be {matches[0]} or {matches[1]}; name the directory with --photos")
        if not matches:
            raise ValueError(f"the photo {name} is not in {self._directory}")
        return matches[0]
