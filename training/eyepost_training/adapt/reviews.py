"""Labels from appliances' exports: the photos that a clinician has graded."""

from collections.abc import Callable, Sequence
from pathlib import Path

from eyepost import limits
from eyepost.errors import EyepostError
from eyepost.exports.archive import ArchiveReader
from eyepost.exports.merging import merge_exports
from eyepost_calibration.datasets.labels import Label


def read_reviews(
    directories: Sequence[Path], open_archive: Callable[[Path], ArchiveReader], output_directory: Path
) -> list[Label]:
    """Extract the reviewed photos into `output_directory`, and return their labels.

    A photo may be in one export and its grade in a later one. A reviewed photo in none raises `EyepostError`.
    """
    rows = merge_exports(map(open_archive, directories)).photos
    reviewed = {row.photo: row for row in rows if row.clinician_grade is not None}
    labels = []
    for directory in directories:
        with open_archive(directory) as archive:
            for member in archive.manifest.hashes:
                if row := reviewed.pop(Path(member).stem, None):
                    with (path := output_directory / Path(member).name).open("wb") as file:
                        archive.copy_member(member, file, limits.MAX_FILE_BYTES)
                    labels.append(
                        Label(
                            path,
                            row.site or row.device,
                            patient=row.patient,
                            grade=row.clinician_grade,
                            dme=row.clinician_macular_risk,
                        )
                    )
    if reviewed:
        raise EyepostError(
            f"{len(reviewed)} photos with a clinician's grade are not in the exports. "
            "Export again with `eyepost usb-export --all --photos`."
        )
    return labels
