"""One image gives one result, in every supported encoding."""

import io
import subprocess

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space

from eyepost.imaging import samples
from eyepost.imaging.formats import detect_format
from support.environment import require_program
from support.images import (
    encode_bare_dicom,
    encode_dicom,
    encode_image,
    make_dicom,
    make_image,
    make_jpeg,
    make_lossless_jpeg_dicom,
    make_raw_dicom,
)

PHOTO = make_image("sick")[:-1, :-1]
RGB = np.ascontiguousarray(PHOTO[..., ::-1])
INVERSE_TRANSPOSES = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def encode_with_pillow(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_png_with_colour_under_alpha():
    alpha = np.where(PHOTO.max(2) > 12, 255, 0).astype(np.uint8)
    return encode_image(".png", np.dstack([np.where(alpha[..., None], PHOTO, np.uint8([255, 0, 90])), alpha]))


def make_captioned_image():
    return cv2.putText(PHOTO.copy(), "A. B. OS", (8, 50), cv2.FONT_HERSHEY_SIMPLEX, 1.4, (255, 255, 255), 3)


def encode_jpeg_2000_dicom():
    from pydicom.encaps import encapsulate

    dataset = make_dicom(Rows=len(RGB), Columns=len(RGB), PhotometricInterpretation="YBR_RCT")
    dataset.PixelData = encapsulate([encode_with_pillow(Image.fromarray(RGB), "JPEG2000", no_jp2=True, mct=1)])
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    return encode_dicom(dataset)


def encode_unmarked_jpeg_dicom(photometric_interpretation, true_rgb):
    """With no JFIF or Adobe segment, only the DICOM label says what the components are."""
    planes = RGB if true_rgb else np.asarray(Image.fromarray(RGB).convert("YCbCr"))
    content = encode_with_pillow(
        Image.frombytes("YCbCr", planes.shape[1::-1], planes.tobytes()), "JPEG", quality=95, subsampling=0
    )
    dataset = samples.make_dicom(content[:2] + content[20:], "D1", "left")
    dataset.PhotometricInterpretation = photometric_interpretation
    return encode_dicom(dataset)


ENCODERS = {
    "jpeg": lambda: samples.encode_jpeg(PHOTO),
    "progressive": lambda: encode_with_pillow(Image.fromarray(RGB), "JPEG", quality=92, progressive=True),
    "jpeg with a trailer": lambda: samples.encode_jpeg(PHOTO) + bytes(5000),
    "cmyk jpeg": lambda: encode_with_pillow(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=95),
    "tiff": lambda: encode_image(".tif", PHOTO),
    "bmp": lambda: encode_image(".bmp", PHOTO),
    "bmp with no size fields": lambda: b"BM" + bytes(4) + encode_image(".bmp", PHOTO)[6:],
    "32-bit bmp, unused alpha": lambda: encode_image(".bmp", np.dstack([PHOTO, np.zeros_like(PHOTO[..., 0])])),
    "32-bit bmp, opaque": lambda: encode_with_pillow(Image.fromarray(RGB).convert("RGBA"), "BMP"),
    "lossless webp": lambda: encode_with_pillow(Image.fromarray(RGB), "WEBP", lossless=True, quality=0, method=0),
    "lossy webp": lambda: encode_with_pillow(Image.fromarray(RGB), "WEBP", quality=95),
    "jp2": lambda: encode_with_pillow(Image.fromarray(RGB), "JPEG2000", irreversible=True, quality_layers=[10], mct=1),
    "16-bit jp2": lambda: encode_image(".jp2", PHOTO.astype(np.uint16) * 257),
    "jpeg 2000 codestream": lambda: encode_with_pillow(Image.fromarray(RGB), "JPEG2000", no_jp2=True),
    "dicom without preamble": lambda: encode_bare_dicom(make_dicom(kind="sick"), has_file_meta=True),
    "bare dicom, implicit": lambda: encode_bare_dicom(make_raw_dicom(RGB, syntax=uid.ImplicitVRLittleEndian)),
    "bare dicom, explicit": lambda: encode_bare_dicom(make_raw_dicom(RGB)),
    "bare dicom, jpeg": lambda: encode_bare_dicom(make_dicom(kind="sick")),
    "16-bit png": lambda: encode_image(".png", PHOTO.astype(np.uint16) * 257),
    "12 bits in a 16-bit tiff": lambda: encode_image(".tif", PHOTO.astype(np.uint16) * 16),
    "alpha": encode_png_with_colour_under_alpha,
    "caption": lambda: encode_image(".png", make_captioned_image()),
    "24 megapixels": lambda: samples.encode_jpeg(samples.place_in_frame(PHOTO, 24)),
    "1 megapixel": lambda: samples.encode_jpeg(samples.place_in_frame(PHOTO, 1)),
    "small field in a large frame": lambda: samples.encode_jpeg(cv2.copyMakeBorder(PHOTO, 700, 700, 900, 900, 0)),
    "cut at top and bottom": lambda: samples.encode_jpeg(PHOTO[130:-130]),
    "dicom rgb": lambda: encode_dicom(make_raw_dicom(RGB)),
    "dicom implicit": lambda: encode_dicom(make_raw_dicom(RGB, syntax=uid.ImplicitVRLittleEndian)),
    "dicom ybr": lambda: encode_dicom(make_raw_dicom(convert_color_space(RGB, "RGB", "YBR_FULL"), "YBR_FULL")),
    "dicom 16 bits": lambda: encode_dicom(make_raw_dicom(RGB.astype(np.uint16) * 257, bits=16)),
    "dicom 12 bits": lambda: encode_dicom(make_raw_dicom(RGB.astype(np.uint16) * 16, bits=12)),
    "dicom jpeg": lambda: encode_dicom(make_dicom(kind="sick")),
    "dicom jpeg called rgb": lambda: encode_dicom(make_dicom(kind="sick", PhotometricInterpretation="RGB")),
    "dicom unmarked ybr called rgb": lambda: encode_unmarked_jpeg_dicom("RGB", true_rgb=False),
    "dicom unmarked true rgb": lambda: encode_unmarked_jpeg_dicom("RGB", true_rgb=True),
    "dicom jpeg 2000": encode_jpeg_2000_dicom,
}


@pytest.fixture(scope="module")
def assert_matches_reference(screener, tmp_path_factory):
    (path := tmp_path_factory.mktemp("reference") / "clean.png").write_bytes(encode_image(".png", PHOTO))
    reference = screener.grade(path)
    assert reference.refer

    def assert_matches(result):
        assert (result.status, result.refer, result.anatomy_eye, result.macula_in_view) == (
            "graded",
            True,
            "left",
            True,
        )
        assert result.severity == pytest.approx(reference.severity, abs=0.3)

    return assert_matches


@pytest.mark.parametrize("encoding", ENCODERS)
def test_grade_any_encoding_matches_reference(encoding, grade_bytes, assert_matches_reference):
    assert_matches_reference(grade_bytes(ENCODERS[encoding](), "misleading.gif"))


def test_grade_lossless_jpeg_dicom_matches_reference(grade_bytes, assert_matches_reference, tmp_path):
    assert_matches_reference(grade_bytes(encode_dicom(make_lossless_jpeg_dicom(make_raw_dicom(RGB), tmp_path))))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSES)
def test_grade_exif_orientation_is_applied(image_format, orientation, grade_bytes):
    upright = Image.fromarray(cv2.copyMakeBorder(cv2.resize(RGB, (500, 500)), 0, 100, 0, 250, 0))
    exif = Image.Exif()
    exif[0x0112] = orientation
    result = grade_bytes(
        encode_with_pillow(upright.transpose(Image.Transpose[INVERSE_TRANSPOSES[orientation]]), image_format, exif=exif)
    )
    assert result.anatomy_eye == "left"
    assert result.field == pytest.approx((0, 0, 500 / 750, 500 / 600), abs=0.02)


def test_grade_stated_laterality_overrides_anatomy(grade_bytes):
    assert grade_bytes(make_jpeg(), "7_OD.jpg").eye == "right"
    result = grade_bytes(encode_dicom(make_dicom(ImageLaterality="R")), "7_OS.dcm")
    assert (result.eye, result.anatomy_eye) == ("right", "left")


@pytest.mark.parametrize(
    "command", ["dcmconv +ti +g", "dcmconv +tb", "dcmcjpls", "dcmcjpeg", "dcmcjpeg +ee", "dcmcrle"]
)
def test_grade_dcmtk_dataset_without_file_meta_matches_reference(
    command, grade_bytes, assert_matches_reference, tmp_path
):
    (path := tmp_path / "IM000001").write_bytes(encode_dicom(make_raw_dicom(RGB, laterality="right")))
    program, *options = command.split()
    subprocess.run([require_program(program), *options, path, path], check=True)
    subprocess.run([require_program("dcmconv"), "--write-dataset", path, path], check=True)
    assert b"DICM" not in path.read_bytes()[:200]
    assert_matches_reference(result := grade_bytes(path.read_bytes()))
    assert result.eye == "right"  # from the tag


@pytest.mark.parametrize(
    "content",
    [
        b"BMI and blood pressure of today's patients\n" * 5,
        b"RIFF\x24\0\0\0WAVEfmt " + bytes(200),
        b"\x08\0\0\0\x04\0\0\0" + bytes(200),
        b"\x02\0\0\0" * 50,
        bytes(200),
    ],
    ids=["text", "audio", "integers", "repeated integer", "zeros"],
)
def test_detect_format_similar_non_image_returns_none(content):
    assert detect_format(content) is None
