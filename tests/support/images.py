"""Test photos, all made from the package's CC0 sample photo."""

import io
import itertools
import zipfile
from functools import cache

import cv2
import numpy as np
from pydicom import uid

from eyepost.imaging import samples

_shot_counter = itertools.count()


def add_lesions(photo, count=90, seed=0):
    """Blot haemorrhages all over, and exudates round the macula."""
    generator, size = np.random.default_rng(seed), len(photo)
    haemorrhages, exudates = np.zeros((2, size, size), np.float32)
    for layer, spot_count, std, max_radius in ((haemorrhages, count, 0.16, 0.011), (exudates, count, 0.05, 0.005)):
        for x, y in np.clip(generator.normal(0.5, std, (spot_count, 2)), 0.2, 0.8) * size:
            corners = generator.normal((x, y), size * generator.uniform(0.002, max_radius), (7, 2))
            cv2.fillConvexPoly(layer, cv2.convexHull(corners.astype(np.int32)), 1.0)
    haemorrhages, exudates = (
        cv2.GaussianBlur(layer, (0, 0), size / 700)[..., None] for layer in (haemorrhages, exudates)
    )
    return np.clip(photo * (1 - haemorrhages * [0.3, 0.45, 0.2]) * (1 + exudates * [0.15, 0.75, 0.2]), 0, 255).astype(
        np.uint8
    )


@cache
def make_image(kind="healthy", laterality="left"):
    photo = samples.load_sample_photo(laterality)
    if kind in ("healthy", "sick"):
        return add_lesions(photo) if kind == "sick" else photo
    return samples.apply_degradation(photo, kind)


@cache
def _encode_cached(kind, laterality):
    return samples.encode_jpeg(make_image(kind, laterality))


def make_jpeg(kind="healthy", laterality="left"):
    """Each call gives other bytes, as each shot from a camera does."""
    comment = b"shot %08d" % next(_shot_counter)
    content = _encode_cached(kind, laterality)
    return content[:20] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2, "big") + comment + content[20:]


def encode_image(suffix, image):
    return cv2.imencode(suffix, image)[1].tobytes()


def make_dicom(patient="D1", laterality="left", kind="healthy", **tags):
    dataset = samples.make_dicom(make_jpeg(kind, laterality), patient, laterality)
    dataset.update(tags)
    return dataset


def make_raw_dicom(rgb, photometric_interpretation="RGB", bits=8, syntax=uid.ExplicitVRLittleEndian, **tags):
    dataset = make_dicom(**tags)
    dataset.file_meta.TransferSyntaxUID = syntax
    del dataset.PixelData
    dataset.set_pixel_data(rgb, photometric_interpretation, bits, generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def encode_dicom(dataset):
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def encode_bare_dicom(dataset, has_file_meta=False):
    """Without the preamble and the DICM prefix; by default also without the file meta information."""
    content = encode_dicom(dataset)[132:]
    return content if has_file_meta else content[12 + int.from_bytes(content[8:12], "little") :]


def make_lossless_jpeg_dicom(dataset, directory):
    import gdcm
    import pydicom

    (path := directory / "lossless.dcm").write_bytes(encode_dicom(dataset))
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return pydicom.dcmread(path)


def make_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()
