"""An export as a FHIR R4 collection: a report for each visit, and an observation for each eye."""

import itertools
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any

from eyepost.exports.formats.records_json import write_json_array
from eyepost.exports.rows import PhotoRow, Records, VisitRow
from eyepost.i18n import messages
from eyepost.output_schema import (
    MACULAR_RISK,
)
from eyepost.result import EYES, Eye

Resource = dict[str, Any]

_LOINC, _SNOMED = "http://loinc.org", "http://snomed.info/sct"
_ABSENT = "http://terminology.hl7.org/CodeSystem/data-absent-reason"
_NAMESPACE = uuid.UUID("6f1d5c0e-3b0a-4a57-9a52-0e7e9057e7e5")
_LOCAL = f"urn:uuid:{_NAMESPACE}"  # Eyepost's own codes: no published system has one for "ungradable"
_SEVERITY_CODES = {"right": "71491-5", "left": "71490-7"}
_BODY_SITE_CODES = {"right": "18944008", "left": "8966001"}
_GRADE_ANSWER_CODES = ("LA18643-9", "LA18644-7", "LA18645-4", "LA18646-2", "LA18648-8")


def write_fhir(records: Records, file: IO[bytes]) -> None:
    file.write(b'{"resourceType":"Bundle","type":"collection"')
    if records.visits:  # FHIR allows no empty array
        file.write(b',"entry":')
        write_json_array(_iterate_entries(records), file)
    file.write(b"}")


def _iterate_entries(records: Records) -> Iterator[Resource]:
    """Requires the photos of each visit to be adjacent and in the order of the visits, as in an export."""
    groups = itertools.groupby(records.photos, lambda photo: photo.visit)
    photo_groups = ((uid, list(photos)) for uid, photos in groups if uid)
    photo_group, shared_ids = next(photo_groups, None), set()
    for visit in records.visits:
        photos = []
        if photo_group and photo_group[0] == visit.visit:
            photos, photo_group = photo_group[1], next(photo_groups, None)
        for resource in _iterate_resources(visit, photos):
            if resource["id"] not in shared_ids:
                yield {"fullUrl": f"urn:uuid:{resource['id']}", "resource": resource}
            if resource["resourceType"] in ("Patient", "Device"):
                shared_ids.add(resource["id"])


def _iterate_resources(visit: VisitRow, photos: Sequence[PhotoRow]) -> Iterator[Resource]:
    issuer = f"urn:uuid:{uuid.uuid5(_NAMESPACE, visit.device)}"
    yield (
        patient := _make_resource(
            "Patient", f"{visit.device} {visit.patient}", identifier=[{"system": issuer, "value": visit.patient}]
        )
    )
    models = ", ".join(sorted({photo.model for photo in photos if photo.model})) or "none"
    yield (
        device := _make_resource(
            "Device",
            f"{visit.device} {models}",
            identifier=[{"value": visit.device}],
            deviceName=[{"name": "Eyepost", "type": "model-name"}],
            version=[{"value": models}],
        )
    )
    effective_time = visit.date if visit.backdated else visit.opened_at
    common_fields = {
        "status": ("final" if visit.finished else "preliminary") if visit.photos else "entered-in-error",
        "subject": _make_reference(patient),
        **({"effectiveDateTime": effective_time} if visit.clock_trusted else {}),
    }
    conclusions: dict[str, str] = {visit.outcome: messages.OUTCOMES[visit.outcome]} | {
        f"reason-{reason}": messages.REFERRAL_REASONS[reason] for reason in visit.referral_reasons.split()
    }
    if visit.overread_first:
        conclusions["overread-first"] = "Cleared after an uncertain photo"
    eyes = [
        _make_resource(
            "Observation",
            f"{visit.visit} {eye}",
            **common_fields,
            device=_make_reference(device),
            **_make_observation_fields(visit, eye, photos),
        )
        for eye in EYES
    ]
    yield from eyes
    yield _make_resource(
        "DiagnosticReport",
        visit.visit,
        **common_fields,
        code=_make_concept(_LOCAL, "screening", "Diabetic retinopathy screening from fundus photos"),
        result=list(map(_make_reference, eyes)),
        conclusion=messages.OUTCOMES[visit.outcome],
        conclusionCode=[_make_concept(_LOCAL, code, text) for code, text in conclusions.items()],
    )


def _make_observation_fields(visit: VisitRow, eye: Eye, photos: Sequence[PhotoRow]) -> Resource:
    outcome, grade, risk, text = (
        getattr(visit, f"{eye}_{key}") for key in ("outcome", "grade", "macular_risk", "result")
    )
    is_reviewed = any(photo.clinician for photo in photos if photo.eye == eye)
    finding: Resource = {
        "code": _make_concept(_LOINC, _SEVERITY_CODES[eye], f"{messages.EYES[eye]}: diabetic retinopathy severity"),
        "bodySite": _make_concept(_SNOMED, _BODY_SITE_CODES[eye], messages.EYES[eye]),
        "method": {"text": f"Fundus photography, graded automatically{' and by a clinician' if is_reviewed else ''}"},
        "interpretation": [_make_concept(_LOCAL, outcome, messages.OUTCOMES[outcome])],
    }
    if outcome in ("incomplete", "ungradable"):
        reason = "not-performed" if outcome == "incomplete" else "unknown"
        return finding | {
            "dataAbsentReason": _make_concept(
                _ABSENT, reason, "Ungradable" if outcome == "ungradable" else "Not graded"
            )
        }
    if risk is not None:
        finding["component"] = [
            {
                "code": _make_concept(
                    _LOCAL, MACULAR_RISK.code, f"{MACULAR_RISK.title}, 0 to {MACULAR_RISK.max_level}"
                ),
                "valueInteger": risk,
            }
        ]
    if grade is None or not text.startswith(messages.GRADES[grade]):  # the page does not state this grade either
        code = "no-referable-disease" if outcome == "no_referral" else "possible-referable-disease"
        return finding | {"valueCodeableConcept": _make_concept(_LOCAL, code, text)}
    return finding | {"valueCodeableConcept": _make_concept(_LOINC, _GRADE_ANSWER_CODES[grade], messages.GRADES[grade])}


def _make_resource(kind: str, key: str, **fields: object) -> Resource:
    """The ID is a hash of `kind` and `key`, the same in every export, so that a server updates the resource."""
    return {"resourceType": kind, "id": str(uuid.uuid5(_NAMESPACE, f"{kind} {key}")), **fields}


def _make_reference(resource: Resource) -> dict[str, str]:
    return {"reference": f"urn:uuid:{resource['id']}"}


def _make_concept(system: str, code: str, text: str) -> Resource:
    return {"coding": [{"system": system, "code": code}], "text": text}
