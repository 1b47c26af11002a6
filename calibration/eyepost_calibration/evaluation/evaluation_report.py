"""The evaluation's HTML report."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from eyepost.imaging.decode import read_photo
from eyepost.imaging.lesion_annotations import draw_evidence
from eyepost_calibration.evaluation.evaluator import EvaluationSample
from eyepost_calibration.evaluation.html_report import create_plot, embed_plot, make_data_uri, write_html_report
from eyepost_calibration.evaluation.metrics import Metrics

_GALLERY_SIZE = 9


def write_report(path: Path, runs: Sequence[tuple[str, Metrics, Sequence[EvaluationSample]]]) -> None:
    """Write the report to `path`. Each run is a model name, its metrics, and the samples for its error gallery."""
    run_contexts = [
        {
            "name": name,
            "metrics": metrics,
            "plots": list(_render_plots(metrics)),
            "errors": list(_render_worst_errors(samples)),
        }
        for name, metrics, samples in runs
    ]
    write_html_report(path, "eyepost_calibration", "evaluation.html", runs=run_contexts)


def _render_plots(metrics: Metrics) -> Iterator[dict[str, str]]:
    axes, confusion = create_plot("Grades", "Predicted", "True"), np.array(metrics["confusion"])
    fractions = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(confusion):
        axes.text(
            column,
            row,
            str(count),
            ha="center",
            va="center",
            color="white" if fractions[row, column] > 0.6 else "black",
        )
    yield embed_plot(axes)
    axes = create_plot("ROC, with the operating points", "1 - specificity", "Sensitivity")
    for name in ("any_dr", "referable", "vision_threatening"):
        if "roc" in (task_metrics := metrics[name]):
            (line,) = axes.plot(*task_metrics["roc"], label=f"{name.replace('_', ' ')}: {task_metrics['auc']:.3f}")
            axes.plot(task_metrics["type_i_error"], task_metrics["sensitivity"], "o", color=line.get_color())
    if axes.lines:
        axes.legend(loc="lower right")
        yield embed_plot(axes)
    if calibration := metrics.get("calibration"):
        axes = create_plot("Calibration", "Predicted probability of referable disease", "Observed fraction")
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.plot(calibration["predicted"], calibration["observed"], "o-")
        yield embed_plot(axes)


def _render_worst_errors(samples: Sequence[EvaluationSample]) -> Iterator[dict[str, str]]:
    """Yield gallery entries: false negatives first, then by descending severity error."""
    misclassified = [
        sample
        for sample in samples
        if sample.result.status == "graded" and sample.label.referable not in (None, sample.result.refer)
    ]
    misclassified.sort(
        key=lambda sample: (not sample.label.referable, -abs((sample.label.grade or 0) - (sample.result.severity or 0)))
    )
    for label, result in misclassified[:_GALLERY_SIZE]:
        photo = read_photo(label.path, 700)
        photo = cv2.resize(photo, (800, round(800 * len(photo) / photo.shape[1])), interpolation=cv2.INTER_AREA)
        decision = "referred" if result.refer else "not referred"
        yield {
            "src": make_data_uri(
                cv2.imencode(".jpg", draw_evidence(photo, result), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes(),
                "jpeg",
            ),
            "caption": f"{label.path.name}: grade {label.grade}; {decision}, severity {result.severity:.1f}.",
        }
