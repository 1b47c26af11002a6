"""Sample photos, made from `sample_left_eye.jpg`: a healthy left eye, by Mikael Häggström (CC0 1.0).

Source: "Medical gallery of Mikael Häggström 2014", WikiJournal of Medicine 1 (2), doi:10.15347/wjm/2014.008.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import simplejpeg

from eyepost.array_types import ImageArray
from eyepost.imaging import degradations
from eyepost.imaging.decode import read_photo
from eyepost.result import Eye

if TYPE_CHECKING:
    from pydicom import Dataset


def load_sample_photo(laterality: Eye) -> ImageArray:
    """Return the sample as BGR of shape (1411, 1411, 3), mirrored for a right eye."""
    left = read_photo(Path(__file__).with_name("sample_left_eye.jpg"))
    return left if laterality == "left" else cv2.flip(left, 1)


def apply_degradation(photo: ImageArray, defect: str, strength: float = 0.8, seed: int = 0) -> ImageArray:
    """Apply `DEGRADATIONS[defect]` to the field. The background stays black, as a camera's mask keeps it."""
    field = cv2.inRange(cv2.medianBlur(np.ascontiguousarray(photo[..., 2]), 5), 30, 255)
    return cv2.copyTo(
        degradations.convert_to_uint8(
            degradations.DEGRADATIONS[defect](photo.astype(np.float32), strength, np.random.default_rng(seed))
        ),
        field,
    )


def place_in_frame(photo: ImageArray, megapixels: float) -> ImageArray:
    """Centre the square `photo` in a 3:2 frame, with sensor noise so that it compresses as a real photo does."""
    height = round((megapixels * 1e6 / 1.5) ** 0.5)
    square = cv2.resize(
        photo, (height, height), interpolation=cv2.INTER_AREA if height < len(photo) else cv2.INTER_CUBIC
    )
    noise = np.random.default_rng(0).integers(0, 4, (height, height, 1), np.uint8).repeat(3, 2)
    return cv2.copyMakeBorder(cv2.subtract(square, noise), 0, 0, height // 4, height // 4, cv2.BORDER_CONSTANT)


def encode_jpeg(pixels: ImageArray, quality: int = 92) -> bytes:
    """Encode the BGR `pixels`."""
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def make_dicom(jpeg_content: bytes, patient_id: str, laterality: Eye) -> "Dataset":
    """Encapsulate `jpeg_content` in an Ophthalmic Photography dataset, as a fundus camera does."""
    from pydicom import Dataset, FileMetaDataset, encaps, uid

    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    height, width, _, _ = simplejpeg.decode_jpeg_header(jpeg_content)
    tags: Any = {
        "SOPClassUID": uid.OphthalmicPhotography8BitImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SpecificCharacterSet": "ISO_IR 192",
        "PatientID": patient_id,
        "ImageLaterality": laterality[0].upper(),
        "Rows": height,
        "Columns": width,
        "SamplesPerPixel": 3,
        "PhotometricInterpretation": "YBR_FULL_422",
        "PlanarConfiguration": 0,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
    }
    dataset.update(tags)
    dataset.add_new("PixelData", "OB", encaps.encapsulate([jpeg_content]))
    dataset["PixelData"].is_undefined_length = True
    return dataset
