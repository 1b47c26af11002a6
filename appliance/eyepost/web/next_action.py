"""Select the operator's next action."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from eyepost.config import Config
from eyepost.i18n import messages
from eyepost.i18n.message_formatting import format_next_step
from eyepost.i18n.messages import N_
from eyepost.i18n.translation import Translate
from eyepost.result import EYES, Eye
from eyepost.rules.visit import REFERRAL_OUTCOMES, get_photo_outcome
from eyepost.store.records import Photo, Visit

DisplayStyle = Literal["idle", "busy", "ask", "retake", "clear", "refer", "urgent"]

_QUESTIONS = {
    "patient": N_("Whose photo is this?"),
    "duplicate": N_("This photo was seen before. Whose is it?"),
    "same_patient": N_("Is this still %(patient)s?"),
    "identity": N_("Two people have this id. Whose photo is this?"),
    "date": N_("Was this photo taken today?"),
    "eye": N_("Which eye is this?"),
}
_LOOK_AT_TARGET = N_("Ask the patient to look at the target.")
_CAPTURE_PROMPTS = {"right": N_("Photograph the right eye"), "left": N_("Photograph the left eye")}
_SECOND_CAPTURE_PROMPTS = {
    "right": N_("Take one more photo of the right eye"),
    "left": N_("Take one more photo of the left eye"),
}
_RETAKE_PROMPTS = {"right": N_("Retake the right eye"), "left": N_("Retake the left eye"), None: N_("Retake the photo")}


class NextAction(NamedTuple):
    style: DisplayStyle
    text: str
    details: Sequence[str] = ()


class VisitSnapshot(NamedTuple):
    """The inputs to `get_next_action`."""

    visit: Visit | None
    photos: Sequence[Photo]  # the visit's, or `latest_photo` alone if it has no visit
    latest_photo: Photo | None = None
    has_passed_gate: bool = False  # `latest_photo` is pending, and the gate has accepted it
    requested_eye: Eye | None = None  # None unless the visit is active and needs a photo


def format_question(photo: Photo, _: Translate) -> str:
    text = _(_QUESTIONS[photo.pending_confirmation]) if photo.pending_confirmation else ""
    return text % {"patient": photo.patient} if photo.pending_confirmation == "same_patient" else text


def get_next_action(snapshot: VisitSnapshot, config: Config, _: Translate) -> NextAction:
    visit, latest_photo = snapshot.visit, snapshot.latest_photo
    if latest_photo and latest_photo.result.status == "pending":
        return NextAction("busy", _("Good photo. Grading…") if snapshot.has_passed_gate else _("Checking the photo…"))
    task = _get_pending_task(snapshot, config, _)
    outcome = visit.state.outcome if visit else get_photo_outcome(latest_photo.finding) if latest_photo else None
    if outcome in REFERRAL_OUTCOMES and not (task and _is_referral_provisional(snapshot)):
        details = [format_next_step(visit, config, _)] if visit else []
        details += [f"{task.text}{'' if task.text.endswith('?') else '.'}", *task.details] if task else []
        return NextAction("urgent" if outcome == "refer_urgent" else "refer", _(messages.OUTCOMES[outcome]), details)
    if task:
        return task
    if visit is None:
        instruction = _("Scan or type the patient's id, then take the photos.")
        return NextAction("idle", _("Ready for the next patient"), [instruction])
    text, details = _(messages.OUTCOMES[visit.state.outcome]), [format_next_step(visit, config, _)]
    if visit.is_backdated:
        return NextAction("idle", _("Old photos, from %(date)s") % {"date": visit.day}, [f"{text}.", *details])
    return NextAction("clear" if outcome == "no_referral" else "idle", text, details)


def _is_referral_provisional(snapshot: VisitSnapshot) -> bool:
    """Return whether the referral rests only on photos that await a second photo, or may be the next patient's."""
    if snapshot.visit is None:
        return False
    eyes = [snapshot.visit.state.get_eye_state(eye) for eye in EYES]
    has_referred_eye = any(
        eye.outcome in REFERRAL_OUTCOMES and not (eye.needs_photo and snapshot.requested_eye) for eye in eyes
    )
    return not has_referred_eye and not any(
        photo.pending_confirmation not in (None, "same_patient") and photo.finding.refer and not photo.finding.uncertain
        for photo in snapshot.photos
    )


def _get_pending_task(snapshot: VisitSnapshot, config: Config, _: Translate) -> NextAction | None:
    visit, latest_photo, eye = snapshot.visit, snapshot.latest_photo, snapshot.requested_eye
    unconfirmed_photo = next((photo for photo in reversed(snapshot.photos) if photo.pending_confirmation), None)
    if (
        latest_photo
        and latest_photo.result.reasons
        and not latest_photo.review
        and latest_photo.pending_confirmation != "same_patient"
    ):
        failed_eye = latest_photo.finding.eye
        needs_retake = (
            eye and visit and (failed_eye in (eye, None) or visit.state.get_eye_state(failed_eye or eye).needs_photo)
        )
        if visit is None or needs_retake:
            advice = [_(text) for text in messages.REASONS[latest_photo.result.reasons[0]]]
            return NextAction(
                "retake", _(_RETAKE_PROMPTS[failed_eye]), advice + _format_attempt(visit, failed_eye, config, _)
            )
    if unconfirmed_photo:
        return NextAction("ask", format_question(unconfirmed_photo, _))
    if any(photo.result.status == "pending" for photo in snapshot.photos):
        return NextAction("busy", _("Checking the photo…"))
    if visit is None or eye is None:
        return None
    state = visit.state.get_eye_state(eye)
    graded_findings = [
        photo.finding for photo in snapshot.photos if photo.finding.eye == eye and photo.finding.grade is not None
    ]
    if state.outcome == "refer":
        details = [_("One photo is not enough to be sure. Keep the patient seated.")]
        has_macula_view = any(finding.macula_in_view for finding in graded_findings)
        return NextAction(
            "retake", _(_SECOND_CAPTURE_PROMPTS[eye]), details if has_macula_view else [*details, _(_LOOK_AT_TARGET)]
        )
    if graded_findings:
        return NextAction("retake", _(_CAPTURE_PROMPTS[eye]), [_("The macula is not in view."), _(_LOOK_AT_TARGET)])
    return NextAction("idle", _((_RETAKE_PROMPTS if state.failed_attempt_count else _CAPTURE_PROMPTS)[eye]))


def _format_attempt(visit: Visit | None, eye: Eye | None, config: Config, _: Translate) -> list[str]:
    attempt = visit.state.get_eye_state(eye).failed_attempt_count + 1 if visit and eye else 0
    text = _("Try %(next)d of %(most)d.") % {"next": attempt, "most": config.visits.max_attempts}
    return [text] if 1 < attempt <= config.visits.max_attempts else []
