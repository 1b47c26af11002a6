"""The DICOM receiver, with a real sender."""

import io
import socket
import struct

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE
from pynetdicom.sop_class import Verification

from eyepost import limits
from eyepost.imaging import samples
from eyepost.intake.storage_scp import is_allowed_sender
from support.images import make_dicom, make_image, make_lossless_jpeg_dicom, make_raw_dicom

RGB = np.ascontiguousarray(make_image()[:-1, :-1, ::-1])


@pytest.fixture
def receiver(appliance):
    return appliance.start("--dicom-port=0")


def test_storage_scp_echo_and_each_sop_class_succeed(receiver, tmp_path):
    sender = AE("ANYONE")
    sender.add_requested_context(Verification)
    association = sender.associate("127.0.0.1", receiver.get_status()["dicom_port"], ae_title="EYEPOST")
    assert association.send_c_echo().Status == 0
    association.release()
    datasets = [
        make_dicom("007"),
        make_raw_dicom(
            RGB.astype(np.uint16) * 257, bits=16, patient="Ñ-2", SOPClassUID=uid.OphthalmicPhotography16BitImageStorage
        ),
        make_raw_dicom(RGB, syntax=uid.ImplicitVRLittleEndian, patient="3", SOPClassUID=uid.VLPhotographicImageStorage),
        make_lossless_jpeg_dicom(
            make_raw_dicom(RGB[::-1].copy(), patient="4", SOPClassUID=uid.SecondaryCaptureImageStorage), tmp_path
        ),
    ]
    assert [receiver.send_dicom(dataset) for dataset in datasets] == [0] * 4
    results = [
        (photo["patient"], photo["eye"], photo["grade"], photo["question"])
        for photo in reversed(receiver.wait_for_results(4))
    ]
    assert results == [(patient, "left", 0, None) for patient in ("007", "Ñ-2", "3", "4")]


def test_storage_scp_success_status_means_photo_is_durable(receiver):
    dataset = make_dicom(PatientName="Secret^Name")
    assert receiver.send_dicom(dataset) == 0
    receiver.kill()
    (blob_path,) = receiver.data_directory.glob("photos/*/*.dcm")
    assert pydicom.dcmread(io.BytesIO(blob_path.read_bytes())).PixelData == dataset.PixelData
    assert receiver.start().wait_for_results(1)[0]["status"] == "graded"
    assert "Secret" not in receiver.read_log()


def test_storage_scp_resend_is_deduplicated_and_reused_uid_is_not(receiver):
    first = samples.make_dicom(samples.encode_jpeg(RGB[..., ::-1]), "D1", "left")
    resent = [first, make_raw_dicom(RGB, SOPInstanceUID=first.SOPInstanceUID)]
    assert [receiver.send_dicom(dataset) for dataset in (first, *resent)] == [0, 0, 0]
    receiver.wait_for_results(1)
    receiver.send_dicom(make_dicom(kind="sick", SOPInstanceUID=first.SOPInstanceUID))
    assert receiver.wait_for_results(2)[0]["refer"]
    first.PatientID, first.SOPInstanceUID = "D2", uid.generate_uid()
    receiver.send_dicom(first)
    assert receiver.wait_for_results(3)[0]["question"] == "duplicate"


def test_storage_scp_conflicting_tags_raise_questions(receiver):
    for tags in (
        {"ImageLaterality": "B"},
        {"Laterality": "R"},
        {"ImageLaterality": "R"},
        {"PatientID": ""},
        {"ImageLaterality": ""},
    ):
        receiver.send_dicom(make_dicom(**tags))
    assert [photo["question"] for photo in reversed(receiver.wait_for_results(5))] == [
        "eye",
        "eye",
        "eye",
        "same_patient",
        None,
    ]


def test_storage_scp_rejects_invalid_dataset_and_oversized_pdu(receiver):
    empty = make_raw_dicom(RGB)
    del empty.PixelData
    assert receiver.send_dicom(empty) == 0xC000
    with (
        socket.create_connection(("127.0.0.1", receiver.get_status()["dicom_port"])) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(struct.pack(">BBL", 1, 0, 2**32 - 1))
        for _ in range(2 * limits.MAX_FILE_BYTES // limits.MIB):
            connection.sendall(bytes(limits.MIB))
    assert receiver.send_dicom(make_dicom()) == 0


def test_is_allowed_sender_accepts_only_listed_addresses():
    senders = ("192.0.2.7", "198.51.100.0/24")
    assert [
        is_allowed_sender(address, senders) for address in ("192.0.2.7", "198.51.100.9", "192.0.2.8", "127.0.0.1")
    ] == [
        True,
        True,
        False,
        False,
    ]
    assert [is_allowed_sender(address, ()) for address in ("127.0.0.1", "192.0.2.7")] == [True, False]
