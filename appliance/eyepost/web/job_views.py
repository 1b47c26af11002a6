"""Start a background job from a form, and present its state and failures."""

from collections.abc import Callable
from secrets import token_hex

from flask import Blueprint, redirect, request, url_for
from flask.typing import ResponseReturnValue

from eyepost.daemon.jobs import JobKind
from eyepost.exports.export_result import ExportResult
from eyepost.exports.usb_drives import UsbDrive, list_usb_drives
from eyepost.i18n.messages import N_
from eyepost.web.context import _, get_appliance, redirect_back
from eyepost.web.error_messages import localize_error
from eyepost.web.view_models import JobCard, JobFailure

blueprint = Blueprint("jobs", __name__)

_FAILURE_TITLES = {
    "export": N_("The export failed. Nothing was marked as exported."),
    "backup": N_("The backup failed."),
    "install": N_("The model was not installed."),
    "rollback": N_("The model was not changed."),
}


@blueprint.post("/jobs/dismiss")
def dismiss_failure() -> ResponseReturnValue:
    get_appliance().jobs.dismiss_failure(request.form.get("kind", ""))
    return redirect_back()


def get_request_key() -> object:
    """Return a value that is equal for two submissions of one rendered form, as after a double tap."""
    return (request.endpoint, hash(frozenset(request.form.items()))) if "form_id" in request.form else object()


def start_job(kind: JobKind, function: Callable[[], object], endpoint: str) -> ResponseReturnValue:
    """Start `function` unless this request repeats the current job's, and redirect to `endpoint`."""
    get_appliance().jobs.start_job(kind, function, get_request_key())
    return redirect(url_for(endpoint, job=1), 303)


def make_job_context() -> dict[str, object]:
    """Return the template variables of a page that starts jobs."""
    jobs = get_appliance().jobs
    drives: list[UsbDrive] = []
    if "since" not in request.args:  # a long poll redraws no form, and may come from a page that was left
        if "job" not in request.args:
            jobs.clear_state()
        drives = list_usb_drives()
    state, card = jobs.state, None
    if state and state.phase != "failed":
        card = JobCard(state.phase == "running", state.kind != "rollback", _format_result(state.result))
    return {"usb_drives": drives, "job": card, "form_id": token_hex(8)}


def list_job_failures() -> list[JobFailure]:
    failures = get_appliance().jobs.failures
    return [JobFailure(kind, _(_FAILURE_TITLES[kind]), localize_error(error)) for kind, error in failures.items()]


def _format_result(result: object) -> str:
    if not isinstance(result, ExportResult):
        return str(result or "")
    sentences = [
        _("Visits: %(visits)d. Photos: %(photos)d.") % {"visits": result.visit_count, "photos": result.photo_count}
    ]
    if result.missing_count:
        sentences.append(_("Photo files missing from the device: %(count)d.") % {"count": result.missing_count})
    if not result.is_recorded:
        sentences.append(_("The device could not record this export, so these results will be exported again."))
    return " ".join(sentences)
