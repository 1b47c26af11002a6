"""A DICOM Storage SCP: C-ECHO and C-STORE."""

import ipaddress
import logging
import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydicom import uid
from pynetdicom import AE, _config, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from eyepost import config, limits
from eyepost.errors import EyepostError
from eyepost.imaging.dicom import TRANSFER_SYNTAXES
from eyepost.intake.dicom_connections import ConnectionPool
from eyepost.intake.ingestor import Ingestor, IngestRequest

log = logging.getLogger(__name__)

AE_TITLE = "EYEPOST"
_SOP_CLASSES = (
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
    uid.VLPhotographicImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
_SUCCESS, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_CHECK_INTERVAL_SECONDS = 0.5
_ALERT_SECONDS = 600  # unless a photo is stored sooner
_MAX_LOGGED_CONTEXT_COUNT = 3

_config.LOG_HANDLER_LEVEL = "none"


class _Server(ThreadedAssociationServer):
    connections: ConnectionPool
    accept_address: Callable[[str], bool]

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if not self.accept_address(address[0]):
            connection.close()
            raise ConnectionRefusedError  # `socketserver` ignores an OSError from this method
        return self.connections.add_connection(connection), address


def is_allowed_sender(address: str, senders: tuple[str, ...]) -> bool:
    """Return whether `address` is in `senders`, or is loopback if that is empty. An AE title is not authenticated."""
    sender = ipaddress.ip_address(address)
    return any(sender in ipaddress.ip_network(network) for network in senders) if senders else sender.is_loopback


class StorageScp:
    name = "dicom"

    def __init__(self, ingestor: Ingestor, settings: config.DicomConfig) -> None:
        self._ingestor, self._settings, self._connections = ingestor, settings, ConnectionPool()
        self._entity = AE(AE_TITLE)
        self._entity.maximum_pdu_size = limits.MIB
        self._entity.network_timeout = None  # a camera may keep one association open all day
        self._entity.maximum_associations = 1000  # `ConnectionPool` enforces the real limit
        self._entity.add_supported_context(Verification)
        for sop_class in _SOP_CLASSES:
            self._entity.add_supported_context(sop_class, list(TRANSFER_SYNTAXES))
        self._last_warning = ""
        self._failed_at = self._stored_at = -math.inf
        self._server = self._bind_server()

    def run(self, stop: threading.Event) -> None:
        """Retry binding until the address is assigned and the port is free, then serve until `stop` is set."""
        while self._server is None:
            if stop.wait(2 * _CHECK_INTERVAL_SECONDS):
                return
            self._server = self._bind_server()
        threading.Thread(target=self._server.serve_forever, name="dicom-listener", daemon=True).start()
        while not stop.wait(_CHECK_INTERVAL_SECONDS):
            for last_received_at in self._connections.remove_failed_transfers():
                log.warning("A DICOM transfer stalled or was cut off, so its photo was not received.")
                self._failed_at = max(self._failed_at, last_received_at)
        self._connections.close_all()

    def list_alerts(self) -> list[str]:
        if self._server is None:
            return ["dicom_unavailable"]
        return ["dicom_failed"] if self._failed_at > max(self._stored_at, time.monotonic() - _ALERT_SECONDS) else []

    def get_status(self) -> dict[str, object]:
        return {"dicom_port": self._server and self._server.server_address[1]}

    def _bind_server(self) -> _Server | None:
        host, port = self._settings.host, self._settings.port or 0
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, _daemonize_reader),
            (evt.EVT_REQUESTED, _select_transfer_syntaxes),
            (evt.EVT_ACCEPTED, self._report_rejected_contexts),
            (evt.EVT_C_STORE, self._store_photo),
        ]
        try:
            server = self._entity.make_server((host, port), evt_handlers=handlers, server_class=_Server)
        except OSError as error:
            self._log_once(f"The DICOM receiver cannot listen on {host} port {port}: {error.strerror}. Retrying.")
            return None
        assert isinstance(server, _Server)
        server.connections, server.accept_address = self._connections, self._accept_address
        return server

    def _accept_address(self, address: str) -> bool:
        senders = () if config.is_loopback(self._settings.host) else self._settings.senders
        if not (is_allowed := is_allowed_sender(address, senders)):
            self._log_once(f"A DICOM connection from {address} was refused: it is not in dicom.senders.")
        return is_allowed

    def _report_rejected_contexts(self, event: evt.Event) -> None:
        """Log refusals, and alert if the sender is left with no way to store a photo."""
        accepted_classes = {context.abstract_syntax for context in event.assoc.accepted_contexts}
        can_store = not accepted_classes.isdisjoint(_SOP_CLASSES)
        rejected_ids = {context.context_id for context in event.assoc.rejected_contexts}
        refusals = [
            f"{_get_uid_name(context.abstract_syntax)} as {_get_uid_name(next(iter(context.transfer_syntax), None))}"
            for context in event.assoc.requestor.requested_contexts
            if context.context_id in rejected_ids
        ]
        if refusals:
            self._log_once(
                f"DICOM presentation contexts from {event.assoc.requestor.address} that were refused: {len(refusals)}, "
                f"such as {'; '.join(refusals[:_MAX_LOGGED_CONTEXT_COUNT])}."
            )
        if not can_store and any("Storage" in refusal for refusal in refusals):  # not for a worklist query
            self._failed_at = time.monotonic()

    def _store_photo(self, event: evt.Event) -> int:
        requestor = event.assoc.requestor
        request = IngestRequest(
            f"{event.request.AffectedSOPInstanceUID}.dcm",  # type: ignore[union-attr]
            "dicom",
            self._ingestor.record_first_sighting(),
            sender=f"{requestor.address} {requestor.ae_title}",
        )
        try:
            self._ingestor.ingest_file(file := self._ingestor.parse_file(request, event.encoded_dataset()))
        except (EyepostError, OSError) as error:
            log.error("A DICOM photo was refused: %s", getattr(error, "strerror", None) or error)
            self._failed_at = time.monotonic()
            return _OUT_OF_RESOURCES
        if file.error:
            log.warning("A DICOM photo was recorded as unreadable: %s.", file.error.reason)
            return _CANNOT_UNDERSTAND
        self._stored_at = time.monotonic()
        return _SUCCESS

    def _log_once(self, message: str) -> None:
        """Log `message` unless it repeats the previous one, as it does when a sender retries."""
        if message != self._last_warning:
            log.warning("%s", message)
        self._last_warning = message


def _daemonize_reader(event: evt.Event) -> None:
    """pynetdicom's reader thread is not a daemon thread, so a stalled peer would keep the process from exiting."""
    event.assoc.dul.daemon = True


def _select_transfer_syntaxes(event: evt.Event) -> None:
    """Accept the sender's first supported transfer syntax, so that it need not transcode; pynetdicom picks ours."""
    for context in event.assoc.requestor.requested_contexts:
        if context.abstract_syntax in _SOP_CLASSES:
            with suppress(StopIteration):
                context.transfer_syntax = [next(filter(TRANSFER_SYNTAXES.__contains__, context.transfer_syntax))]


def _get_uid_name(value: uid.UID | None) -> str:
    return value.name if value and value.is_valid else "an invalid UID"
