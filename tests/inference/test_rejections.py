"""What cannot be graded gets no grade, and a reason."""

import os
import resource
import struct
import zlib
from functools import cache

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from skimage import data as stock_images

from eyepost import Screener, limits
from eyepost.bundle.archive import Bundle
from eyepost.imaging import samples
from eyepost.imaging.field_of_view import detect_field_of_view
from eyepost.output_schema import QUALITY_DEFECTS
from support.bundles import make_bundle_variant
from support.cli import run_cli
from support.images import (
    encode_bare_dicom,
    encode_dicom,
    encode_image,
    make_dicom,
    make_image,
    make_jpeg,
    make_raw_dicom,
)

ENCODERS = {
    "jpeg": make_jpeg,
    "png": lambda: encode_image(".png", make_image()),
    "tiff": lambda: encode_image(".tif", make_image()),
    "bmp": lambda: encode_image(".bmp", make_image()),
    "webp": lambda: cv2.imencode(".webp", make_image(), [cv2.IMWRITE_WEBP_QUALITY, 90])[1].tobytes(),
    "jpeg 2000": cache(lambda: encode_image(".jp2", make_image())),
    "bare dicom": lambda: encode_bare_dicom(make_raw_dicom(make_image()[..., ::-1].copy())),
    "dicom jpeg": lambda: encode_dicom(make_dicom()),
    "dicom raw": lambda: encode_dicom(make_raw_dicom(make_image()[..., ::-1].copy())),
}


def assert_ungraded(result, status):
    assert result.status == status
    assert result.reasons
    assert result.message
    assert (result.grade, result.severity, result.p_referable, result.refer, result.macular_risk) == (None,) * 5


@pytest.mark.parametrize("defect", QUALITY_DEFECTS)
def test_grade_degraded_photo_is_retake_with_its_defect(defect, grade_bytes):
    result = grade_bytes(make_jpeg(defect))
    assert_ungraded(result, "retake")
    assert result.reasons[0] == defect


@pytest.mark.parametrize("defect", QUALITY_DEFECTS)
def test_grade_mildly_degraded_photo_is_graded(defect, grade_bytes):
    assert grade_bytes(samples.encode_jpeg(samples.apply_degradation(make_image(), defect, 0.15))).status == "graded"


def test_grade_blur_that_hides_small_lesions_is_retake(grade_bytes):
    assert grade_bytes(samples.encode_jpeg(cv2.GaussianBlur(make_image(), (0, 0), 10))).reasons[0] == "blurred"


def test_grade_borderline_photo_refers_but_never_clears(tmp_path):
    strict = replace(Bundle().manifest.thresholds, gradable=0.9999)
    screener = Screener(make_bundle_variant(tmp_path / "strict.eyepost", thresholds=strict))
    for kind in ("healthy", "sick"):
        (tmp_path / kind).write_bytes(make_jpeg(kind))
    assert_ungraded(screener.grade(tmp_path / "healthy"), "retake")
    sick = screener.grade(tmp_path / "sick")
    assert (sick.status, sick.refer, sick.reasons, sick.eye) == ("graded", True, (), "left")


@pytest.mark.parametrize(
    ("photo", "reason"),
    [
        (np.zeros((600, 800, 3), np.uint8), "dark"),
        (cv2.resize(make_image(), (200, 200)), "too_small"),
        (make_image()[:640], "obscured"),
    ],
    ids=["black", "thumbnail", "half a field"],
)
def test_grade_black_small_or_partial_field_is_retake(photo, reason, grade_bytes):
    result = grade_bytes(samples.encode_jpeg(photo))
    assert_ungraded(result, "retake")
    assert result.reasons == (reason,)


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "immunohistochemistry", "page", "rocket"])
@pytest.mark.parametrize("masked", [False, True])
def test_grade_stock_image_is_not_fundus(name, masked, grade_bytes):
    image = getattr(stock_images, name)()
    image = cv2.resize(image[..., ::-1] if image.ndim == 3 else image, (800, 800))
    if masked:
        image = cv2.copyTo(image, cv2.circle(np.zeros((800, 800), np.uint8), (400, 400), 390, 255, -1))
    assert_ungraded(grade_bytes(samples.encode_jpeg(image)), "not_fundus")


@pytest.mark.parametrize("channels", [[1, 1, 1], [2, 1, 0], [0, 2, 1], 1], ids=str)
def test_grade_grey_or_false_colour_is_not_fundus(channels, grade_bytes):
    assert_ungraded(grade_bytes(encode_image(".png", np.ascontiguousarray(make_image()[..., channels]))), "not_fundus")


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.995])
def test_grade_truncated_file_is_unreadable(kind, fraction, grade_bytes):
    content = ENCODERS[kind]()
    assert_ungraded(grade_bytes(content[: int(len(content) * fraction)]), "unreadable")


def test_grade_jpeg_with_gap_or_false_end_marker_is_unreadable(grade_bytes):
    content = make_jpeg()
    thumbnail = samples.encode_jpeg(cv2.resize(make_image(), (64, 64)))
    with_thumbnail = content[:2] + b"\xff\xe2" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + content[2:]
    assert grade_bytes(with_thumbnail).status == "graded"
    for corrupted in (
        with_thumbnail[:-9000],
        content[:60000] + b"\xff\xd9",
        content[:60000] + bytes(40000) + content[100000:],
    ):
        assert_ungraded(grade_bytes(corrupted), "unreadable")


def test_grade_non_image_path_gives_its_reason(screener, grade_bytes, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    results = [
        grade_bytes(b""),
        grade_bytes(b"a note"),
        screener.grade(tmp_path / "gone"),
        screener.grade(tmp_path / "pipe"),
    ]
    assert [result.reasons[0] for result in results] == ["empty", "unsupported", "cannot_open", "cannot_open"]


def test_grade_oversized_input_is_rejected_under_memory_limit(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 30000, 30000, 8, 2, 0, 0, 0)
    png = encode_image(".png", make_image()[:8, :8])
    (tmp_path / "wide.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    content = make_jpeg()
    offset = content.index(b"\xff\xc0") + 5
    (tmp_path / "wide.jpg").write_bytes(content[:offset] + struct.pack(">HH", 12000, 12000) + content[offset + 4 :])
    (tmp_path / "wide.dcm").write_bytes(encode_dicom(make_dicom(Rows=60000, Columns=60000)))
    bmp, jp2 = (encode_image(suffix, make_image()[:64, :64]) for suffix in (".bmp", ".jp2"))
    # With 8-bit run-length compression, a small file can declare any size.
    (tmp_path / "wide.bmp").write_bytes(bmp[:18] + struct.pack("<iiHHII", 30000, 30000, 1, 8, 1, 0) + bmp[38:])
    size_offset = jp2.index(b"\xff\x4f\xff\x51") + 8
    wide_jp2 = jp2[:size_offset] + struct.pack(">II", 30000, 30000) + jp2[size_offset + 8 :]
    (tmp_path / "wide.jp2").write_bytes(wide_jp2)  # its JP2 header still says 64 by 64
    (tmp_path / "wide.j2k").write_bytes(wide_jp2[size_offset - 8 :])
    webp = encode_image(".webp", make_image()[:8, :8])  # lossless: 14 bits each for width - 1 and height - 1
    (tmp_path / "wide.webp").write_bytes(webp[:21] + struct.pack("<I", (1 << 28) - 1) + webp[25:])
    with (tmp_path / "long.jpg").open("wb") as file:
        file.truncate(40 * limits.MAX_FILE_BYTES)
    memory_limit = 1500 * limits.MIB
    completed_process = run_cli(
        "grade",
        tmp_path,
        "--json",
        "--threads=1",
        exit_code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit)),
    )
    assert completed_process.stdout.count('"reasons": ["too_large"]') == 7
    assert 'wide.jp2", "status": "unreadable", "reasons": ["damaged"]' in completed_process.stdout


def crop_to_4_by_3(photo):
    """A 4:3 crop at 95% of the width of the field in `photo`."""
    field = detect_field_of_view(photo)
    x, y, half_width, half_height = map(round, (field.x, field.y, 0.95 * field.rx, 0.75 * 0.95 * field.rx))
    return photo[y - half_height : y + half_height, x - half_width : x + half_width]


@pytest.mark.parametrize(("kind", "expected_refer"), [("healthy", False), ("sick", True)])
def test_grade_field_cropped_on_four_sides_is_graded(kind, expected_refer, grade_bytes):
    result = grade_bytes(samples.encode_jpeg(crop_to_4_by_3(make_image(kind))))
    assert (result.status, result.refer) == ("graded", expected_refer)


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "immunohistochemistry", "rocket"])
def test_grade_stock_image_with_black_corners_is_not_fundus(name, grade_bytes):
    image = cv2.resize(getattr(stock_images, name)()[..., ::-1], (800, 600))
    mask = cv2.circle(np.zeros((600, 800), np.uint8), (400, 300), 421, 255, cv2.FILLED)
    assert_ungraded(grade_bytes(samples.encode_jpeg(cv2.copyTo(image, mask))), "not_fundus")
