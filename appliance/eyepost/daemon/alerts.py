"""Alert codes in order of severity, with the operator's instruction for each."""

from typing import NamedTuple

from eyepost.i18n.messages import DRIFTS, N_


class Alert(NamedTuple):
    stops_screening: bool
    text: str


ALERTS = {
    "disk_full": Alert(True, N_("The disk is full. New photos are refused. Export, back up, and call support.")),
    "inbox_missing": Alert(True, N_("The camera's folder cannot be reached. Check the cable and the camera.")),
    "inbox_unreadable": Alert(
        True, N_("Part of the camera's folder cannot be read, so photos are missed. Call support.")
    ),
    "dicom_unavailable": Alert(True, N_("The camera cannot send photos. Check the network cable and the camera.")),
    "intake_failing": Alert(True, N_("Photos cannot be stored. They wait in the camera's folder.")),
    "grading_stopped": Alert(True, N_("Grading has stopped. Photos are kept. Restart the device.")),
    "dicom_failed": Alert(False, N_("A photo from the camera did not arrive. Send it again, or call support.")),
    "clock": Alert(False, N_("The clock is wrong. Set it on the Device page.")),
    "disk_low": Alert(False, N_("The disk is nearly full. Export, back up, and call support.")),
    "bundle_fallback": Alert(False, N_("The installed model does not run, so an earlier one is grading.")),
    "backend_fallback": Alert(False, N_("A slower backend is grading. The Device page says why.")),
    "rebuilt": Alert(False, N_("The database was damaged and has been rebuilt. Check today's list.")),
    "hot": Alert(False, N_("The device is hot. Clear its vents and keep it out of the sun.")),
    **{drift: Alert(False, text) for drift, text in DRIFTS.items()},
    "lamp": Alert(False, N_("The lamp is unplugged.")),
    "scanner": Alert(False, N_("The barcode scanner is unplugged.")),
    "printer_stuck": Alert(False, N_("The printer is not printing. Check its paper and its cover.")),
    "printer": Alert(False, N_("The printer is unplugged.")),
}
