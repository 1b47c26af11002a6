"""Convert an exception into an error page, or into JSON for the API."""

import logging
import traceback

from flask import render_template, request
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from werkzeug.exceptions import HTTPException

from eyepost.errors import EyepostError
from eyepost.i18n.messages import N_
from eyepost.web.context import _
from eyepost.web.error_messages import UNEXPECTED_ERROR, localize_error, localize_message

log = logging.getLogger(__name__)


def handle_error(error: Exception) -> ResponseReturnValue:
    status_code, message = 500, _(UNEXPECTED_ERROR)
    if isinstance(error, CSRFError):
        status_code, message = 403, _("This form is out of date. Go back, reload the page and try again.")
    elif isinstance(error, HTTPException):
        status_code = error.code or 500
        messages = {404: _("There is no such page."), 413: _("The file is too large.")}
        description = error.description or ""
        fallback = (
            description
            if request.path.startswith("/api/")
            else N_("The request was not understood. Go back and try again.")
        )
        message = messages.get(status_code) or localize_message(description, fallback)
    elif isinstance(error, EyepostError):
        status_code, message = 422 if request.method == "POST" else 503, localize_error(error)
    elif isinstance(error, OSError) and error.strerror:
        status_code, message = 507, _("The disk failed, so this was not stored. Try again, then call support.")
        log.error("A request raised an I/O error: %s", error.strerror)
    else:  # without the exception's message, which could contain a patient ID
        stack_trace = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed with %s:\n%s", type(error).__name__, stack_trace)
    if request.path.startswith("/api/"):
        return {"error": message}, status_code
    return render_template("error.html", message=message), status_code
