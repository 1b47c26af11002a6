"""The Export page, which writes an export or a backup to a USB drive."""

from functools import partial

from flask import Blueprint, abort, flash, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from eyepost.errors import EyepostError
from eyepost.exports import passphrases
from eyepost.exports.drive_jobs import DriveJob, run_drive_job
from eyepost.i18n.messages import N_
from eyepost.store import secrets
from eyepost.web import job_views
from eyepost.web.context import _, get_appliance
from eyepost.workflow.screening_service import OPERATOR

blueprint = Blueprint("exports", __name__)


@blueprint.get("/export")
def show_export() -> str:
    appliance = get_appliance()
    stored_passphrase = secrets.read_secret(appliance.data_directory, "export-passphrase")
    is_portable = passphrases.is_portable(stored_passphrase or "")
    return render_template(
        "export.html",
        **job_views.make_job_context(),
        totals=appliance.repository.get_totals(),
        last_export=appliance.repository.db.get_metadata("last_export"),
        last_backup=appliance.repository.db.get_metadata("last_backup"),
        has_passphrase=bool(stored_passphrase),
        passphrase_warning=None if is_portable else _(passphrases.NOT_PORTABLE_WARNING),
        allow_unencrypted=appliance.config.export.allow_unencrypted,
    )


@blueprint.post("/export")
def start_export() -> ResponseReturnValue:
    appliance, form = get_appliance(), request.form
    if (scope := form.get("scope", "new")) not in ("new", "all", "backup"):
        abort(400)
    actor = f"{OPERATOR} at {request.remote_addr}"
    job = DriveJob(
        appliance.data_directory, form.get("usb_drive", ""), scope, "photos" in form, _get_passphrase(), actor
    )
    totals, state = appliance.repository.get_totals(), appliance.jobs.state
    is_empty = scope == "new" and not (totals["unexported_visits"] or totals["unexported_photos"])
    is_running = state is not None and state.phase == "running"
    if is_empty and not is_running and not appliance.jobs.is_repeat(job_views.get_request_key()):
        flash(_("There are no new results, so nothing was written."))
        return redirect(url_for("exports.show_export"), 303)
    return job_views.start_job(
        "backup" if scope == "backup" else "export", partial(run_drive_job, job), "exports.show_export"
    )


def _get_passphrase() -> str | None:
    """Return the stored passphrase, or else the form's confirmed one; None for an allowed unencrypted copy."""
    appliance, form = get_appliance(), request.form
    if "plain" in form:
        if not appliance.config.export.allow_unencrypted:
            abort(403, N_("This site does not allow unencrypted copies."))
        return None
    if stored_passphrase := secrets.read_secret(appliance.data_directory, "export-passphrase"):
        return stored_passphrase
    if form.get("passphrase", "") != form.get("passphrase_confirmation", ""):
        raise EyepostError(N_("The two passphrases differ. Type them again."))
    return passphrases.check_archive_passphrase(form.get("passphrase", ""))
