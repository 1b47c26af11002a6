"""Form handlers for the operator's changes to visits and photos."""

from datetime import date
from pathlib import PureWindowsPath

import msgspec
from flask import Blueprint, abort, flash, g, redirect, request, url_for
from flask.typing import ResponseReturnValue

from eyepost import limits
from eyepost.errors import EyepostError
from eyepost.intake.file_reader import ingest_upload
from eyepost.intake.ingestor import IngestRequest
from eyepost.metadata.photo_metadata import normalize_patient_id
from eyepost.output_schema import GRADER_OUTPUTS
from eyepost.result import EYES
from eyepost.rules.review import Review
from eyepost.web.context import _, format_id_parameter, get_appliance, redirect_back
from eyepost.workflow.screening_service import OPERATOR

blueprint = Blueprint("actions", __name__)


@blueprint.post("/visits")
def open_visit() -> ResponseReturnValue:
    patient_id = normalize_patient_id(request.form.get("patient"))
    get_appliance().service.set_active_patient(patient_id)  # an invalid ID still deactivates the previous patient
    if "patient" in request.form:
        _get_patient_id()
    return redirect(url_for("pages.show_now"), 303)


@blueprint.post(f"/visits/{format_id_parameter('visit_id')}/finish")
def finish_visit(visit_id: int) -> ResponseReturnValue:
    get_appliance().service.finish_visit(visit_id)
    return redirect_back()


@blueprint.post("/upload")
def upload_photos() -> ResponseReturnValue:
    ingestor, files = get_appliance().ingestor, [file for file in request.files.getlist("photos") if file.filename]
    if not files:
        raise EyepostError(_("Choose a photo or a ZIP first."))
    ingested = []
    for file in files:
        name = PureWindowsPath(file.filename or "").name
        ingest_request = IngestRequest(name, "upload", g.first_sighting, is_single=len(files) == 1)
        ingested += ingest_upload(ingestor, ingest_request, file.stream)
    if duplicate_count := sum(not is_new for _photo, is_new in ingested):
        flash(_("Photos that were already here: %(count)d.") % {"count": duplicate_count})
    return redirect_back()


@blueprint.post(f"/photos/{format_id_parameter('photo_id')}/move")
def move_photo(photo_id: int) -> ResponseReturnValue:
    revision = _get_revision(photo_id)
    patient_id = None if "nobody" in request.form else _get_patient_id()
    eye = next((eye for eye in EYES if eye == request.form.get("eye")), None)
    get_appliance().service.move_photo(photo_id, patient_id, eye, _get_actor() or OPERATOR, revision)
    return redirect_back()


@blueprint.post(f"/photos/{format_id_parameter('photo_id')}/same-patient")
def answer_same_patient(photo_id: int) -> ResponseReturnValue:
    get_appliance().service.answer_same_patient(photo_id, request.form.get("answer") == "yes", _get_revision(photo_id))
    return redirect_back()


@blueprint.post(f"/photos/{format_id_parameter('photo_id')}/date")
def set_acquisition_day(photo_id: int) -> ResponseReturnValue:
    try:
        day = None if "on_arrival" in request.form else date.fromisoformat(request.form.get("day", ""))
    except ValueError:
        raise EyepostError(_("That date cannot be right.")) from None
    get_appliance().service.set_acquisition_day(photo_id, day, _get_revision(photo_id))
    return redirect_back()


@blueprint.post(f"/photos/{format_id_parameter('photo_id')}/review")
def review_photo(photo_id: int) -> ResponseReturnValue:
    revision, form = _get_revision(photo_id), request.form
    fields = {
        "who": _get_actor(),
        **{output.name: form.get(output.name) or None for output in GRADER_OUTPUTS},
        "grade": None if form.get("grade") == "ungradable" else form.get("grade", ""),
        "macula_in_view": "macula_in_view" in form,
    }
    try:
        review = msgspec.convert(fields, Review, strict=False)
    except msgspec.ValidationError:
        raise EyepostError(_("Give the clinician's name and a grade.")) from None
    get_appliance().service.review_photo(photo_id, review, revision)
    return redirect_back()


@blueprint.post(f"/visits/{format_id_parameter('visit_id')}/slip")
def print_slip(visit_id: int) -> ResponseReturnValue:
    printer, repository = get_appliance().printer, get_appliance().repository
    if not (printer and printer.is_connected):
        raise EyepostError(_("The printer is unplugged."))
    if any(photo.finding.is_unresolved for photo in repository.list_photos_by_visit(visit_id)):
        raise EyepostError(_("Answer the question about this patient's photos first."))
    printer.print_slip(repository.get_visit(visit_id) or abort(404))
    return redirect_back()


def _get_patient_id() -> str:
    if patient_id := normalize_patient_id(request.form.get("suggested_patient") or request.form.get("patient")):
        return patient_id
    raise EyepostError(_("Give a patient id of 1 to %(most)d characters.") % {"most": limits.MAX_PATIENT_ID_LENGTH})


def _get_actor() -> str | None:
    return normalize_patient_id(request.form.get("who"))


def _get_revision(photo_id: int) -> int | None:
    """Return the revision of `photo_id` that the form was rendered from. Responds 404 if there is no such photo."""
    return request.form.get("revision", type=int) if get_appliance().repository.get_photo(photo_id) else abort(404)
