"""The Device page and its form handlers."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from eyepost.bundle.archive import SUFFIX, Bundle, BundleError
from eyepost.errors import EyepostError
from eyepost.exports import usb_drives
from eyepost.i18n.messages import N_
from eyepost.inference.bundle_store import BundleStore
from eyepost.inference.function_worker import BACKGROUND_NICENESS, FunctionWorker
from eyepost.web import job_views
from eyepost.web.context import _, get_appliance
from eyepost.web.error_messages import localize_message

blueprint = Blueprint("device", __name__)


@blueprint.get("/device")
def show_device() -> str:
    appliance = get_appliance()
    status = appliance.health.get_status()
    try:
        can_roll_back = BundleStore(appliance.data_directory).read_slot_state().previous is not None
    except BundleError:
        can_roll_back = False
    return render_template(
        "device.html",
        status=status,
        **job_views.make_job_context(),
        fault=localize_message(status["fault"]) if status["fault"] else "",
        backend_note=localize_message(status["backend_note"]) if status["backend_note"] else "",
        can_roll_back=can_roll_back,
        has_unacknowledged_drift=bool(appliance.drift_monitor.unacknowledged_codes),
    )


@blueprint.post("/device/clock")
def set_clock() -> ResponseReturnValue:
    appliance = get_appliance()
    try:
        unix_time = datetime.fromisoformat(request.form.get("time", "")).timestamp()
    except (ValueError, OverflowError):
        raise EyepostError(_("That date cannot be right.")) from None
    if appliance.clock.is_far_ahead(unix_time) and "confirmed" not in request.form:
        return render_template("confirm_date.html", entered_time=datetime.fromtimestamp(unix_time))
    appliance.service.set_clock(unix_time)
    return _refresh_device_page()


@blueprint.post("/device/clock/confirm")
def confirm_clock() -> ResponseReturnValue:
    now = get_appliance().clock.get_timestamp()
    if now.clock_valid and request.form.get("day") == now.day:
        get_appliance().service.set_clock(now.unix_time)
    return redirect(url_for("pages.show_now"), 303)


@blueprint.post("/device/rebuilt")
def acknowledge_rebuild() -> ResponseReturnValue:
    get_appliance().repository.db.set_metadata("rebuilt", "")
    return _refresh_device_page()


@blueprint.post("/device/drift")
def acknowledge_drift() -> ResponseReturnValue:
    get_appliance().drift_monitor.acknowledge_drift()
    return _refresh_device_page()


@blueprint.post("/device/bundle")
def install_bundle() -> ResponseReturnValue:
    bundle_store, audit_change = BundleStore(get_appliance().data_directory), _make_bundle_auditor("install")
    device = request.form.get("usb_drive", "")

    def install_from_drive() -> str:
        with usb_drives.mount_usb_drive(device) as (mount_point, unmount_drive):
            paths = [path for path in mount_point.iterdir() if path.suffix.lower() == SUFFIX and path.name[0] != "."]
            if len(paths) != 1:
                raise EyepostError(N_("The stick must hold exactly one model file, in its top folder."))
            bundle_id = audit_change(_call_at_low_priority(partial(bundle_store.install_bundle, paths[0])))
            with suppress(EyepostError):  # the drive was only read, and the bundle is installed
                unmount_drive()
            return bundle_id

    return job_views.start_job("install", install_from_drive, "device.show_device")


@blueprint.post("/device/rollback")
def roll_back_bundle() -> ResponseReturnValue:
    bundle_store, audit_change = BundleStore(get_appliance().data_directory), _make_bundle_auditor("rollback")
    return job_views.start_job(
        "rollback", lambda: audit_change(_call_at_low_priority(bundle_store.roll_back)), "device.show_device"
    )


def _call_at_low_priority(function: Callable[[], Bundle]) -> Bundle:
    """Verify and self-test in another process, so that a live photo keeps the CPU."""
    with FunctionWorker(BACKGROUND_NICENESS) as worker:
        return worker.call_function(function)


def _refresh_device_page() -> ResponseReturnValue:
    get_appliance().health.check_health()
    return redirect(url_for("device.show_device"), 303)


def _make_bundle_auditor(action: str) -> Callable[[Bundle], str]:
    """Return a function that audits the change to a bundle and returns its ID. It needs no request context."""
    appliance = get_appliance()

    def audit_change(bundle: Bundle) -> str:
        worker = appliance.supervisor.worker
        appliance.service.record_device_change(action, worker and worker.info.model, bundle.id)
        return bundle.id

    return audit_change
