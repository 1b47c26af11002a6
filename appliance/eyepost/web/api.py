"""The JSON API."""

from typing import Any

from flask import Blueprint, abort, request

from eyepost.web.context import get_appliance

blueprint = Blueprint("api", __name__, url_prefix="/api")

_DEFAULT_LIMIT, _MAX_LIMIT = 100, 100_000


@blueprint.get("/status")
def get_status() -> dict[str, Any]:
    return get_appliance().health.get_status()


@blueprint.get("/photos")
def list_photos() -> list[dict[str, Any]]:
    photos = [photo.to_dict() for photo in get_appliance().repository.list_newest_photos(_parse_limit())]
    if gate_result := get_appliance().service.gate_result:
        for photo in photos:
            if photo["id"] == gate_result[0] and photo["status"] == "pending":
                photo["gradeability"] = gate_result[1].gradeability
    return photos


@blueprint.get("/visits")
def list_visits() -> list[dict[str, Any]]:
    active_visit_id = get_appliance().service.get_operator_state().visit_id
    return [visit.to_dict() for visit in get_appliance().repository.list_newest_visits(_parse_limit(), active_visit_id)]


def _parse_limit() -> int:
    limit = request.args.get("limit", type=int) if "limit" in request.args else _DEFAULT_LIMIT
    if limit is None or limit < 0:
        abort(400, "limit must be a whole number, 0 or more.")
    return min(limit, _MAX_LIMIT)
