"""The DICOM receiver and the inbox, with files encoded and sent by DCMTK."""

import numpy as np
import pydicom
from pydicom import uid

from support.dcmtk import run_dcmtk
from support.images import encode_dicom, make_image, make_raw_dicom
from support.polling import wait_until


def write_dicom(path, shift, encoder=None, **tags):
    """Write a photo that `shift` (pixels) makes distinct, transcoded by the DCMTK command `encoder`."""
    pixels = np.ascontiguousarray(np.roll(make_image(), shift, 1)[:-1, :-1, ::-1])
    path.write_bytes(encode_dicom(make_raw_dicom(pixels, patient=f"P{shift}", **tags)))
    if encoder:
        assert run_dcmtk(*encoder, path, path).returncode == 0
    return path


def send_file(appliance, path, *options):
    return run_dcmtk("storescu", "-R", *options, "127.0.0.1", appliance.get_status()["dicom_port"], path)


def test_storage_scp_each_encoding_is_stored_as_sent_and_graded(appliance, tmp_path):
    appliance.start("--dicom-port=0")
    true_color = {"SOPClassUID": uid.MultiFrameTrueColorSecondaryCaptureImageStorage, "NumberOfFrames": 1}
    cases = [  # +C offers the compressed and the uncompressed syntaxes in one presentation context
        (["dcmcjpls"], ["-xt"], {}),
        (["dcmcjpls", "+en"], ["-xu"], {}),
        (["dcmcjpeg", "+ee"], ["-xx"], {}),
        (["dcmcjpeg", "+eb"], ["-xy", "+C"], {}),
        (None, [], true_color),
    ]
    expected_syntaxes = {}
    for index, (encoder, options, tags) in enumerate(cases):
        path = write_dicom(tmp_path / f"{index}.dcm", index, encoder, **tags)
        expected_syntaxes[f"P{index}"] = pydicom.dcmread(path).file_meta.TransferSyntaxUID
        process = send_file(appliance, path, *options)
        assert process.returncode == 0, process.stderr
    assert [photo["status"] for photo in appliance.wait_for_results(len(cases))] == ["graded"] * len(cases)
    stored = map(pydicom.dcmread, appliance.data_directory.glob("photos/*/*.dcm"))
    assert {dataset.PatientID: dataset.file_meta.TransferSyntaxUID for dataset in stored} == expected_syntaxes
    assert appliance.get_status()["alerts"] == []


def test_storage_scp_refused_class_is_logged_and_alerts_until_next_photo(appliance, tmp_path):
    appliance.start("--dicom-port=0")
    assert send_file(appliance, write_dicom(tmp_path / "ct.dcm", 0, SOPClassUID=uid.CTImageStorage)).returncode != 0
    wait_until(lambda: appliance.get_status()["alerts"] == ["dicom_failed"])
    assert "CT Image Storage as Explicit VR" in appliance.read_log()
    assert send_file(appliance, write_dicom(tmp_path / "photo.dcm", 1)).returncode == 0
    wait_until(lambda: appliance.get_status()["alerts"] == [])


def test_watcher_dicom_without_preamble_or_suffix_is_graded(running_appliance, tmp_path):
    path = write_dicom(tmp_path / "IM000001", 0, ["dcmconv", "-F", "+ti"])
    photo = running_appliance.write_and_wait(path.name, path.read_bytes())
    assert (photo["patient"], photo["status"]) == ("P0", "graded")
