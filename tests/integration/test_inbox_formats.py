"""BMP, WebP, JPEG 2000 and DICOM without a preamble, through the inbox and `grade`."""

import json

import cv2
import pytest

from eyepost.errors import UnreadableError
from eyepost.intake.completeness import check_complete
from support.cli import run_cli
from support.images import encode_bare_dicom, encode_image, make_image, make_raw_dicom


def test_inbox_and_grade_less_common_formats_are_graded_with_patient_and_eye(appliance, tmp_path):
    image = cv2.resize(make_image("sick"), (900, 900), interpolation=cv2.INTER_AREA)
    files = {
        "B1_L.bmp": encode_image(".bmp", image),
        "W1_L.webp": encode_image(".webp", cv2.flip(image, 0)),
        "J1_L.jp2": encode_image(".jp2", image[20:]),
        "IM000001": encode_bare_dicom(make_raw_dicom(image[:-20, :, ::-1].copy(), patient="D1")),
    }
    appliance.start()
    photos = [appliance.write_and_wait(name, content) for name, content in files.items()]
    assert [(photo["patient"], photo["eye"], photo["refer"]) for photo in photos] == [
        (patient_id, "left", True) for patient_id in ("B1", "W1", "J1", "D1")
    ]
    (directory := tmp_path / "photos").mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)
    lines = run_cli("grade", directory, "--json").stdout.splitlines()
    assert [json.loads(line)["refer"] for line in lines] == [True] * 4


@pytest.mark.parametrize("suffix", [".bmp", ".webp", ".jp2"])
def test_check_complete_every_prefix_of_a_file_is_rejected(suffix):
    content = encode_image(suffix, cv2.resize(make_image(), (33, 34)))
    check_complete(content)
    check_complete(content + bytes(100))
    for length in range(len(content)):
        with pytest.raises(UnreadableError):
            check_complete(content[:length])
