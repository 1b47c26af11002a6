"""Build view models from the store."""

from collections.abc import Sequence

from eyepost.i18n.message_formatting import format_next_step
from eyepost.result import EYES, Eye
from eyepost.rules.visit import OUTCOMES, get_photo_outcome
from eyepost.store.records import Photo, Visit
from eyepost.web.context import _, get_appliance
from eyepost.web.next_action import VisitSnapshot, format_question, get_next_action
from eyepost.web.view_models import PhotoForm, VisitViewModel


def make_visit_view_model(visit: Visit | None, latest_photo: Photo | None = None) -> VisitViewModel:
    """Call inside the read transaction that returned `visit`, so that its state and its photos agree."""
    appliance = get_appliance()
    repository, service = appliance.repository, appliance.service
    photos = repository.list_photos_by_visit(visit.id) if visit else [latest_photo] if latest_photo else []
    is_active = visit is not None and visit.id == service.get_operator_state().visit_id and not visit.is_backdated
    requested_eye = service.get_requested_eye(visit) if visit and is_active else None
    gate_result = service.gate_result
    has_passed_gate = bool(latest_photo and gate_result and gate_result[0] == latest_photo.id)
    snapshot = VisitSnapshot(visit, photos, latest_photo, has_passed_gate, requested_eye)
    requested_state = visit.state.get_eye_state(requested_eye) if visit and requested_eye else None
    return VisitViewModel(
        visit=visit,
        photos=photos,
        latest_photo=latest_photo,
        requested_eye=requested_eye,
        next_action=get_next_action(snapshot, appliance.config, _),
        next_step=format_next_step(visit, appliance.config, _) if visit else "",
        deciding_photos={eye: _select_deciding_photo(visit, photos, eye) for eye in EYES} if visit else {},
        question_forms=make_question_forms(photos),
        earlier_visits=_list_earlier_visits(visit) if visit else [],
        is_unresolved=any(photo.finding.is_unresolved for photo in photos),
        awaits_second_photo=requested_state is not None and requested_state.outcome == "refer",
        has_printer=appliance.printer is not None,
    )


def make_question_forms(photos: Sequence[Photo]) -> list[PhotoForm]:
    """Return a form per pending confirmation, newest first. One `same_patient` or `date` form covers several photos."""
    photos_by_group: dict[object, Photo] = {}
    for photo in sorted(photos, key=lambda photo: -photo.id):
        if photo.pending_confirmation:
            group_keys = {
                "same_patient": (photo.visit_id,),
                "date": (photo.visit_id, photo.ingest_metadata.acquired_on),
            }
            photos_by_group.setdefault(group_keys.get(photo.pending_confirmation, photo.id), photo)
    return list(map(make_photo_form, photos_by_group.values()))


def make_photo_form(photo: Photo) -> PhotoForm:
    appliance = get_appliance()
    disputed_patient_id = photo.patient if photo.pending_confirmation == "identity" else None
    demographics = appliance.repository.list_demographics(disputed_patient_id) if disputed_patient_id else []
    return PhotoForm(
        photo=photo,
        question=format_question(photo, _),
        duplicate_of=appliance.repository.get_photo(photo.duplicate_of),
        accepted_demographics=next((entry.description for entry in demographics if entry.description), None),
        has_arrived_today=photo.ingest_metadata.timestamp.day == appliance.clock.get_timestamp().day,
    )


def _list_earlier_visits(visit: Visit) -> list[Visit]:
    visits = get_appliance().repository.list_visits_by_patient(visit.patient)
    return [other for other in visits if other.photo_count and (other.day, other.id) < (visit.day, visit.id)]


def _select_deciding_photo(visit: Visit, photos: Sequence[Photo], eye: Eye) -> Photo | None:
    """Return the photo behind the state of `eye`: its worst graded one (its mildest if cleared), else its newest."""
    is_cleared = visit.state.get_eye_state(eye).outcome == "no_referral"

    def rank_photo(photo: Photo) -> tuple[bool, bool, int, int, bool, int]:
        finding = photo.finding
        severity = OUTCOMES.index(get_photo_outcome(finding))
        return (
            finding.refer is not None and not finding.is_unresolved,
            finding.refer is not None,
            -severity if is_cleared else severity,
            finding.grade or 0,
            finding.macula_in_view,
            photo.id,
        )

    return max((photo for photo in photos if photo.finding.eye == eye), key=rank_photo, default=None)
