"""A file with more than one fundus image is never graded, and a preview or an overlay is not a second image."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from pydicom.encaps import encapsulate

from eyepost import limits
from eyepost.imaging import samples
from support.images import encode_dicom, encode_image, make_dicom, make_image, make_jpeg, make_raw_dicom

HEALTHY, DISEASED = (
    cv2.resize(make_image(kind), (800, 800), interpolation=cv2.INTER_AREA) for kind in ("healthy", "sick")
)


def pad_right(photo, width=400, value=0):
    return cv2.copyMakeBorder(photo, 0, 0, 0, width, cv2.BORDER_CONSTANT, value=(value,) * 3)


def append_scaled(size, background=0):
    canvas = pad_right(HEALTHY, size, background)
    canvas[:size, -size:] = cv2.resize(DISEASED, (size, size), interpolation=cv2.INTER_AREA)
    return canvas


def draw_text(photo, origin, colour=(255, 255, 255)):
    return cv2.putText(photo, "ANA R.", origin, cv2.FONT_HERSHEY_SIMPLEX, 2, colour, 6)


def draw_logo(colour):
    return cv2.circle(pad_right(HEALTHY), (1000, 200), 170, colour, cv2.FILLED)


def encode_pages(image_format, *pages, **options):
    first, *others = (Image.fromarray(page[..., ::-1]) for page in pages)
    first.save(file := io.BytesIO(), image_format, save_all=True, append_images=others, **options)
    return file.getvalue()


def assert_multiple_fields(result):
    assert (result.status, result.reasons, result.refer) == ("retake", ("multiple_fields",), None)


MONTAGES = {
    "side by side": lambda: np.hstack([pad_right(HEALTHY, 100), DISEASED]),
    "touching": lambda: np.hstack([HEALTHY[:, :-30], DISEASED[:, 30:]]),
    "stacked": lambda: np.vstack([HEALTHY, DISEASED]),
    "stacked at cut edges": lambda: np.vstack([HEALTHY[90:-90], DISEASED[90:-90]]),
    "2x2": lambda: np.tile(np.hstack([HEALTHY, DISEASED]), (2, 1, 1)),
    "unequal size": lambda: append_scaled(400),
    "white canvas": lambda: append_scaled(560, background=255),
    "dark second field": lambda: np.hstack([HEALTHY, DISEASED // 5]),
    "grey second field": lambda: np.hstack([HEALTHY, DISEASED[..., [1, 1, 1]]]),
}
SINGLE_FIELDS = {
    "caption": lambda: draw_text(pad_right(HEALTHY), (820, 100)),
    "text panel": lambda: draw_text(pad_right(HEALTHY, 300, 90), (820, 100)),
    "notch": lambda: cv2.circle(HEALTHY.copy(), (680, 125), 35, (40, 80, 200), cv2.FILLED),
    "plain logo": lambda: draw_logo((30, 90, 220)),
    "lettered logo": lambda: draw_text(draw_logo((160, 60, 20)), (890, 220)),
    "inset preview": lambda: append_scaled(200),
    "shadow across the field": lambda: cv2.line(HEALTHY.copy(), (400, 0), (400, 800), (0, 0, 0), 200),
    "shadow at one side": lambda: cv2.circle(HEALTHY.copy(), (100, 400), 330, (0, 0, 0), cv2.FILLED),
}


@pytest.mark.parametrize("layout", MONTAGES)
def test_grade_montage_requests_retake(layout, grade_bytes):
    assert_multiple_fields(grade_bytes(samples.encode_jpeg(MONTAGES[layout]())))


@pytest.mark.parametrize("overlay", SINGLE_FIELDS)
def test_grade_single_field_with_overlay_is_not_multiple_fields(overlay, grade_bytes):
    result = grade_bytes(samples.encode_jpeg(SINGLE_FIELDS[overlay]()))
    assert "multiple_fields" not in result.reasons
    assert result.status == "graded" or "shadow" in overlay


@pytest.mark.parametrize("image_format", ["TIFF", "MPO", "PNG"])
def test_grade_different_pages_requests_retake(image_format, grade_bytes):
    assert_multiple_fields(grade_bytes(encode_pages(image_format, HEALTHY, HEALTHY, DISEASED)))


def test_grade_12_bit_tiff_pages_requests_retake(grade_bytes):
    pages = [page.astype(np.uint16) * 16 for page in (HEALTHY, DISEASED)]
    assert_multiple_fields(grade_bytes(cv2.imencodemulti(".tif", pages)[1].tobytes()))


@pytest.mark.parametrize("image_format", ["TIFF", "MPO"])
@pytest.mark.parametrize("size", [160, 500, 800])
def test_grade_page_with_scaled_copy_is_graded(image_format, size, grade_bytes):
    copy = cv2.resize(HEALTHY, (size, size), interpolation=cv2.INTER_AREA)
    assert grade_bytes(encode_pages(image_format, HEALTHY, copy)).status == "graded"


def test_grade_tiff_with_declared_preview_is_graded(grade_bytes):
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for page, subfile_type in ((HEALTHY, 0), (pad_right(HEALTHY)[::2, ::2], 1)):
            Image.fromarray(page[..., ::-1]).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    assert grade_bytes(file.getvalue()).status == "graded"


def test_grade_jpeg_with_declared_preview_is_graded_even_if_removed(grade_bytes):
    content = bytearray(encode_pages("MPO", HEALTHY, pad_right(HEALTHY)))
    first_entry = content.index(b"\0\0\3\0", content.index(b"MPF\0") + 40)  # the type of a primary image, little-endian
    content[first_entry + 16 : first_entry + 20] = b"\2\0\1\0"  # Large Thumbnail
    assert grade_bytes(content).status == "graded"
    assert grade_bytes(content[: content.rindex(b"\xff\xd8\xff")]).status == "graded"


def test_grade_page_count_over_limit_requests_retake(grade_bytes):
    assert_multiple_fields(grade_bytes(encode_pages("TIFF", HEALTHY, *[HEALTHY[::20, ::20]] * limits.MAX_PAGE_COUNT)))


def test_grade_truncated_second_page_is_unreadable(grade_bytes):
    assert grade_bytes(encode_pages("MPO", HEALTHY, DISEASED)[:-9000]).status == "unreadable"


def test_grade_multi_frame_dicom_requests_retake(grade_bytes):
    uncompressed = make_raw_dicom(np.stack([HEALTHY, DISEASED])[..., ::-1].copy())
    compressed = make_dicom(NumberOfFrames=2, PixelData=encapsulate([make_jpeg(), make_jpeg("sick")]))
    for dataset in (uncompressed, compressed):
        assert_multiple_fields(grade_bytes(encode_dicom(dataset)))


def test_grade_oct_volume_is_unsupported(grade_bytes):
    volume = make_raw_dicom(np.zeros((4, 64, 64), np.uint8), "MONOCHROME2", Modality="OPT")
    assert grade_bytes(encode_dicom(volume)).reasons == ("unsupported",)


def test_grade_all_montage_keeps_retake_status(screener, tmp_path):
    (path := tmp_path / "montage.png").write_bytes(encode_image(".png", MONTAGES["stacked"]()))
    assert screener.grade(path, grade_all=True).status == "retake"
