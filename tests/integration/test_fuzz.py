"""Fuzz the inbox and the decoders: any file gives a crop or a documented reason."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyepost import config
from eyepost.errors import UnreadableError
from eyepost.i18n.messages import REASONS
from eyepost.imaging import samples
from eyepost.imaging.fundus_image import load_fundus_image
from eyepost.intake.inbox_files import InboxFiles, PendingFile
from eyepost.intake.ingestor import Ingestor
from eyepost.store.clock import Clock
from eyepost.workflow.screening_service import ScreeningService
from support.images import encode_bare_dicom, encode_dicom, encode_image, make_image, make_raw_dicom, make_zip
from support.stores import create_store

SMALL_IMAGE = cv2.resize(make_image(), (24, 24))
VALID_FILES = [
    *(encode_image(suffix, SMALL_IMAGE) for suffix in (".jpg", ".png", ".tif", ".bmp", ".webp")),
    encode_image(".jp2", cv2.resize(SMALL_IMAGE, (32, 32))),
    encode_bare_dicom(make_raw_dicom(SMALL_IMAGE[:6, :6].copy(), SOPInstanceUID="1.2.4")),
    encode_dicom(make_raw_dicom(SMALL_IMAGE[:6, :6].copy(), SOPInstanceUID="1.2.3")),
    encode_dicom(samples.make_dicom(samples.encode_jpeg(SMALL_IMAGE), "1", "left")),
    make_zip({"a/1_L.jpg": b"\xff\xd8\xff"}),
]
edits = st.lists(st.tuples(st.floats(0, 0.999), st.binary(min_size=1, max_size=4)), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def inbox(tmp_path_factory):
    directory, repository = tmp_path_factory.mktemp("inbox"), create_store(tmp_path_factory.mktemp("data"))
    ingestor = Ingestor(ScreeningService(repository, Clock(repository.db), config.VisitConfig()), config.Config())
    return (
        directory,
        InboxFiles(directory, ingestor, repository.db, stability_timeout_seconds=0),
        ingestor.record_first_sighting(),
    )


@settings(max_examples=500)
@given(st.sampled_from(VALID_FILES), edits)
def test_inbox_corrupted_file_is_processed_and_decodes_or_has_reason(inbox, valid_content, changes):
    directory, files, first_sighting = inbox
    content = bytearray(valid_content)
    for fraction, replacement in changes:
        content[(offset := int(fraction * len(content))) : offset + len(replacement)] = replacement
    (directory / (name := f"{len(files.known_fingerprints)}.jpg")).write_bytes(content)
    assert files.process_if_stable(name, PendingFile(first_sighting, is_backlog=False))
    while files.has_tasks:
        files.advance_tasks()
    try:
        assert load_fundus_image(bytes(content)).crop.pixels.shape == (640, 640, 3)
    except UnreadableError as error:
        assert error.reason in {"damaged", "truncated", "unsupported", "too_large", "no_picture"}
        assert error.reason in REASONS  # the page has a sentence for it


@settings(max_examples=150)
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)), st.lists(st.tuples(*[st.integers(-100, 400)] * 4), max_size=3)
)
def test_load_fundus_image_any_ellipses_give_finite_metrics(size, ellipses):
    image = np.zeros((*size, 3), np.uint8)
    for x, y, x_radius, y_radius in ellipses:
        cv2.ellipse(image, (x, y), (abs(x_radius), abs(y_radius)), 0, 0, 360, (40, 90, 200), -1)
    image_metrics = dict(vars(load_fundus_image(encode_image(".png", image)).image_metrics))
    assert np.isfinite([*(image_metrics.pop("appearance") or {}).values(), *image_metrics.values()]).all()
