"""A run's learning curves, as JSON Lines and as a plot."""

import json
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

CURVE_FILE_NAME = "curve.jsonl"


def append_metrics(directory: Path, step: int, metrics: Mapping[str, float]) -> str:
    """Append one JSON line with `step` and `metrics`, rounded to 4 decimals, and return that line."""
    line = json.dumps({"step": step, **{name: round(float(value), 4) for name, value in metrics.items()}})
    with (directory / CURVE_FILE_NAME).open("a") as file:
        print(line, file=file)
    return line


def read_curve(directory: Path) -> list[dict[str, float]]:
    """Return the recorded rows, oldest first."""
    return list(map(json.loads, (directory / CURVE_FILE_NAME).read_text().splitlines()))


def plot_curve(directory: Path) -> None:
    """Write `curve.png`: losses on the left axes, other metrics on the right."""
    rows, figure = read_curve(directory), Figure((10, 4), layout="constrained")
    loss_axes, metric_axes = figure.subplots(1, 2)
    for name in dict.fromkeys(name for row in rows for name in row if name != "step"):
        points = [(row["step"], row[name]) for row in rows if name in row]
        (loss_axes if name.endswith("loss") else metric_axes).plot(*zip(*points, strict=True), ".-", label=name)
    for axes, title in ((loss_axes, "Loss"), (metric_axes, "Validation")):
        axes.set(title=title, xlabel="Step")
        if axes.lines:
            axes.legend(fontsize="small")
    figure.savefig(directory / "curve.png", dpi=110)
