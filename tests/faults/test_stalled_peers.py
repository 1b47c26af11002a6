"""DICOM senders and printers that stop part-way."""

import os
import socket
import struct
import time
from contextlib import ExitStack

import pytest
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification

from eyepost.intake.dicom_connections import MAX_CONNECTION_COUNT
from support.hardware import FakeSerialDevice
from support.images import make_dicom, make_jpeg
from support.polling import wait_until

CAMPAIGN = bool(os.environ.get("EYEPOST_CAMPAIGN"))


def record_association_request(port):
    """Return the bytes of a valid A-ASSOCIATE-RQ PDU."""
    sender, sent = AE("CAMERA"), []
    sender.add_requested_context(Verification)
    sender.associate(
        "127.0.0.1", port, evt_handlers=[(evt.EVT_DATA_SENT, lambda event: sent.append(event.data))]
    ).release()
    return sent[0]


def open_stalled_transfer(port, association_request):
    """Associate, then send half of a P-DATA-TF PDU."""
    connection = socket.create_connection(("127.0.0.1", port), timeout=40)
    connection.sendall(association_request)
    assert connection.recv(65536)[0] == 2  # A-ASSOCIATE-AC
    connection.sendall(struct.pack(">BBL", 4, 0, 16000) + bytes(8000))
    return connection


def test_storage_scp_many_stalled_transfers_block_neither_photos_nor_sigterm(appliance):
    port = appliance.start("--dicom-port=0").get_status()["dicom_port"]
    request = record_association_request(port)
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTION_COUNT + 4):
            stack.enter_context(open_stalled_transfer(port, request))
        wait_until(lambda: appliance.get_status()["alerts"] == ["dicom_failed"])
        assert appliance.send_dicom(make_dicom()) == 0
        wait_until(lambda: appliance.get_status()["alerts"] == [])
        appliance.stop()


def test_storage_scp_disconnects_stalled_transfer_and_keeps_idle_association(appliance):
    port = appliance.start("--dicom-port=0").get_status()["dicom_port"]
    sender, dataset = AE("CAMERA"), make_dicom()
    sender.network_timeout = None
    sender.add_requested_context(dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID)
    idle_association, idle_until = sender.associate("127.0.0.1", port), time.monotonic() + 65
    try:
        with open_stalled_transfer(port, record_association_request(port)) as connection:
            assert connection.recv(1) == b""
        wait_until(lambda: appliance.get_status()["alerts"] == ["dicom_failed"])
        assert "stalled or was cut off" in appliance.read_log()
        if CAMPAIGN:  # outlast pynetdicom's default network timeout of 60 s
            time.sleep(max(0, idle_until - time.monotonic()))
        assert idle_association.send_c_store(dataset).Status == 0
    finally:
        idle_association.release()


@pytest.mark.parametrize("recovery", ["resumed", "replugged"])
def test_printer_stalled_keeps_slips_and_alert_until_it_prints(appliance, recovery):
    printer = FakeSerialDevice(appliance.root / "printer")
    appliance.settings = f'[serial]\nprinter = "{printer.link}"\n'
    appliance.start()
    wait_until(lambda: appliance.get_status()["serial"]["printer"])
    printer.set_stalled(True)
    for patient in ("A1", "B2", "C3"):
        appliance.write_and_wait(f"{patient}_R.jpg", make_jpeg(laterality="right"))
        left_photo = appliance.write_and_wait(f"{patient}_L.jpg", make_jpeg())
    appliance.post(f"photos/{left_photo['id']}/move", nobody="1")  # C3's queued result no longer stands
    wait_until(lambda: appliance.get_status()["alerts"] == ["printer_stuck"])
    for _ in range(20):
        time.sleep(0.1)
        assert appliance.get_status()["alerts"] == ["printer_stuck"]
    if recovery == "resumed":
        printer.set_stalled(False)
    else:
        printer.unplug()
        wait_until(lambda: appliance.get_status()["alerts"] == ["printer"])
        printer.plug()
    wait_until(lambda: printer.read_received().count(b"\x1dVB") >= 2 and not appliance.get_status()["alerts"])
    assert [printer.read_received().count(f": {patient}".encode()) for patient in ("A1", "B2", "C3")] == [1, 1, 0]
