"""The read-only pages for patients, photos and statistics."""

from flask import Blueprint, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from eyepost.i18n.translation import LANGUAGES
from eyepost.store import audit
from eyepost.web.context import format_id_parameter, get_appliance
from eyepost.web.error_messages import localize_message
from eyepost.web.presenters import make_photo_form, make_question_forms, make_visit_view_model

blueprint = Blueprint("pages", __name__)

_MAX_VISIT_COUNT, _MAX_PHOTO_COUNT = 200, 20  # rows on the Today page
_RECALL_PREVIEW_COUNT, _MAX_RECALL_COUNT = 10, 5000
_PLOTTED_DAY_COUNT = 14


@blueprint.get("/")
def show_now() -> str:
    appliance = get_appliance()
    repository = appliance.repository
    with repository.db.transaction(write=False):
        state = appliance.service.get_operator_state()
        view = make_visit_view_model(repository.get_visit(state.visit_id), repository.get_photo(state.photo_id))
        unconfirmed_count = repository.count_unconfirmed_photos()
    return render_template(
        "now.html",
        view=view,
        has_other_questions=unconfirmed_count > sum(bool(photo.pending_confirmation) for photo in view.photos),
        date_form=view.latest_photo and make_photo_form(view.latest_photo),
        suggested_patient_id=state.suggested_patient_id,
        now=appliance.clock.get_timestamp(),
    )


@blueprint.get(f"/visits/{format_id_parameter('visit_id')}")
def show_visit(visit_id: int) -> str:
    repository = get_appliance().repository
    with repository.db.transaction(write=False):
        view = make_visit_view_model(repository.get_visit(visit_id) or abort(404))
    return render_template("visit.html", view=view, audit_entries=audit.list_entries(repository.db, visit_id=visit_id))


@blueprint.get(f"/visits/{format_id_parameter('visit_id')}/letter")
def show_letter(visit_id: int) -> str:
    repository = get_appliance().repository
    with repository.db.transaction(write=False):
        view = make_visit_view_model(repository.get_visit(visit_id) or abort(404))
    return render_template("letter.html", view=view, site_name=get_appliance().config.site.name)


@blueprint.get("/today")
def show_today() -> str:
    repository, day = get_appliance().repository, get_appliance().clock.get_timestamp().day
    query, shows_all_recalls = request.args.get("q", "").strip(), "recalls" in request.args
    if query:
        visits, recalls = repository.search_visits(query, _MAX_VISIT_COUNT), []
    else:
        visits = repository.list_visits_by_day(day, _MAX_VISIT_COUNT)
        recalls = repository.list_recall_visits(day, _MAX_RECALL_COUNT if shows_all_recalls else _RECALL_PREVIEW_COUNT)
    return render_template(
        "today.html",
        query=query,
        visits=visits,
        has_more_visits=len(visits) == _MAX_VISIT_COUNT,
        recalls=recalls,
        has_more_recalls=len(recalls) == _RECALL_PREVIEW_COUNT and not shows_all_recalls,
        question_forms=make_question_forms(repository.list_unconfirmed_photos(_MAX_PHOTO_COUNT)),
        unreadable_photos=repository.list_unreadable_photos(day, _MAX_PHOTO_COUNT),
    )


@blueprint.get("/figures")
def show_statistics() -> str:
    days = get_appliance().repository.get_daily_statistics(_PLOTTED_DAY_COUNT)
    answer_counts = get_appliance().repository.count_model_answers(days[0]["day"]) if days else {}
    return render_template("statistics.html", days=days, answer_counts=answer_counts)


@blueprint.get(f"/photos/{format_id_parameter('photo_id')}")
def show_photo(photo_id: int) -> str:
    repository = get_appliance().repository
    photo = repository.get_photo(photo_id) or abort(404)
    audit_entries = audit.list_entries(repository.db, photo_id, photo.visit_id)
    backend_note = localize_message(photo.result.backend_note) if photo.result.backend_note else ""
    return render_template(
        "photo.html", photo=photo, form=make_photo_form(photo), backend_note=backend_note, audit_entries=audit_entries
    )


@blueprint.get("/language/<code>")
def set_language(code: str) -> ResponseReturnValue:
    response = redirect(url_for("pages.show_now"))
    response.set_cookie("language", code if code in LANGUAGES else abort(404), max_age=10**9, samesite="Strict")
    return response
