"""The Flask application factory."""

import jinja2
from flask import Flask, g, request, session
from flask.typing import ResponseReturnValue

from eyepost.daemon.alerts import ALERTS
from eyepost.daemon.appliance import Appliance
from eyepost.i18n import message_formatting, messages
from eyepost.i18n.translation import LANGUAGES
from eyepost.imaging.lesion_annotations import compute_outline
from eyepost.result import EYES, LesionAnnotation
from eyepost.rules.visit import REFERRAL_OUTCOMES, get_photo_outcome
from eyepost.web import actions, api, device_views, export_views, job_views, pages, previews
from eyepost.web.access_control import AccessControl
from eyepost.web.context import _, get_language
from eyepost.web.error_pages import handle_error
from eyepost.web.view_models import Layout

_LONG_POLL_SECONDS = 1.0  # live.js reports a lost connection after three times this
_PRECOMPILED_TEMPLATES = ("base.html", "macros.html", "questions.html", "now.html")  # needed for the first result


def make_app(appliance: Appliance) -> Flask:
    app = Flask(__name__)
    app.extensions["eyepost"] = appliance
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}

    @app.before_request
    def record_first_sighting() -> None:
        """Registered before the CSRF check, which reads an upload's whole body."""
        g.first_sighting = appliance.service.record_first_sighting()

    AccessControl(app, appliance)
    for views in (pages, previews, actions, export_views, device_views, job_views, api):
        app.register_blueprint(views.blueprint)
    app.jinja_env.globals.update(
        _=_,
        LANGUAGES=LANGUAGES,
        REFERRAL_OUTCOMES=REFERRAL_OUTCOMES,
        get_photo_outcome=get_photo_outcome,
        EYES=EYES,
        messages=messages,
        message_formatting=message_formatting,
        compute_outline=compute_outline,
        make_legend_annotation=lambda kind: LesionAnnotation(kind, 0.5, 0.5, 0.33),
    )

    @app.before_request
    def wait_for_change() -> ResponseReturnValue | None:
        """Long polling: a request with `since` is answered when the state version differs from it, or with 204."""
        since = request.args.get("since")
        if since is not None and not appliance.notifier.wait_for_change(since, _LONG_POLL_SECONDS):
            return "", 204
        g.state_version = appliance.notifier.state_version  # read before the store, so that no change is missed
        return None

    @app.context_processor
    def make_layout() -> dict[str, Layout]:
        alerts = [ALERTS[code] for code in appliance.health.alerts]
        return {
            "layout": Layout(
                get_language(), g.get("state_version", ""), alerts, job_views.list_job_failures(), "login" in session
            )
        }

    app.register_error_handler(Exception, handle_error)
    for name in _PRECOMPILED_TEMPLATES:
        app.jinja_env.get_template(name)
    return app
