"""Self-contained HTML reports: templates, number formats, and plots as embedded images."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from eyepost import atomic_io


def create_plot(title: str, x_label: str, y_label: str) -> Axes:
    """Return the axes of a new 4.4 x 4 inch figure."""
    axes = Figure((4.4, 4), layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return axes


def embed_plot(axes: Axes) -> dict[str, str]:
    """Render the figure of `axes` as PNG, and return the `src` and `alt` attributes of its `<img>`."""
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return {"src": make_data_uri(image.getvalue(), "png"), "alt": axes.get_title()}


def make_data_uri(content: bytes, image_format: str) -> str:
    """Return `content` as a base64 data URI with the media type `image/{image_format}`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def format_metric(metrics: Mapping[str, Any], name: str) -> str:
    """Format `metrics[name]` with its interval: AUC and kappa as decimals, proportions as percentages, None as "-"."""
    value, interval = metrics.get(name), metrics.get(f"{name}_ci")
    if value is None:
        return "-"
    format_spec = ".3f" if name in ("auc", "qwk", "brier", "error", "good_against_poor_p") else ".1%"
    return f"{value:{format_spec}}" + (
        f" ({interval[0]:{format_spec}} to {interval[1]:{format_spec}})" if interval else ""
    )


def write_html_report(path: Path, package: str, template: str, **context: object) -> None:
    """Render `template` from `package` with autoescaping, and write it atomically to `path`."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "eyepost_calibration")]
    environment = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    atomic_io.write_atomic(
        path, environment.get_template(template).render(format_metric=format_metric, **context).encode()
    )
