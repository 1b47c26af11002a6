"""Endpoints for a photo's preview and heatmap images."""

from functools import lru_cache, partial
from pathlib import Path

import cv2
from flask import Blueprint, Response, abort

from eyepost.imaging.heatmap import render_heatmap
from eyepost.imaging.thumbnails import render_preview
from eyepost.inference.function_worker import BACKGROUND_NICENESS, FunctionWorker
from eyepost.web.context import format_id_parameter, get_appliance

blueprint = Blueprint("previews", __name__)

_PREVIEW_TIMEOUT_SECONDS = 60
_preview_worker = FunctionWorker(BACKGROUND_NICENESS)  # one decode at a time, outside the daemon


@blueprint.get(f"/photos/{format_id_parameter('photo_id')}/preview.jpg")
def get_preview(photo_id: int) -> Response:
    photo = get_appliance().repository.get_photo(photo_id)
    # `aspect` is set only if the worker decoded the file without crashing.
    if photo is None or photo.result.aspect is None or photo.ingest_metadata.blob_path is None:
        abort(404)
    path = get_appliance().data_directory / photo.ingest_metadata.blob_path
    return Response(_encode_preview(path), mimetype="image/jpeg")


@blueprint.get(f"/photos/{format_id_parameter('photo_id')}/heat.png")
def get_heatmap(photo_id: int) -> Response:
    photo = get_appliance().repository.get_photo(photo_id)
    if photo is None or photo.result.heat is None:
        abort(404)
    return Response(cv2.imencode(".png", render_heatmap(photo.result.heat, 192))[1].tobytes(), mimetype="image/png")


@lru_cache(maxsize=16)
def _encode_preview(path: Path) -> bytes:
    return _preview_worker.call_function(partial(render_preview, path), _PREVIEW_TIMEOUT_SECONDS)
