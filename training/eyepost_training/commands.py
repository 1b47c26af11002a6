"""`eyepost train`."""

import dataclasses
from pathlib import Path

import click

from eyepost.commands import INPUT_FILE, OUTPUT_DIRECTORY, threads_option
from eyepost_calibration.commands import photos_option
from eyepost_training.recipes import RECIPES


@click.command()
@click.argument("label_files", metavar="LABELS...", type=INPUT_FILE, nargs=-1, required=True)
@click.option("--recipe", "recipe_name", type=click.Choice(list(RECIPES)), required=True, help="What to train.")
@click.option(
    "--out",
    type=OUTPUT_DIRECTORY,
    default="runs",
    help="The run goes into a directory in here, named after the recipe.",
)
@click.option("--architecture", help="For a classifier: another timm model, such as resnet34.a1_in1k.")
@click.option("--size", type=click.IntRange(64, 1024), help="For a classifier: the input size in pixels.")
@click.option("--steps", type=click.IntRange(1), help="In place of the recipe's length.")
@click.option("--batch", type=click.IntRange(2), help="Photos in each step, over all processes.")
@click.option("--folds", type=click.IntRange(2, 20), help="Cross-validate over the patients in `train` and `val`.")
@click.option(
    "--minutes", type=click.FloatRange(0, min_open=True), help="Train for this long, in place of a number of steps."
)
@click.option("--start", type=INPUT_FILE, help="Initialize from these weights.")
@click.option("--from-scratch", is_flag=True, help="Start from random weights, and download none.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="For the weights and the augmentation.")
@photos_option
@threads_option
def train(
    label_files: tuple[Path, ...],
    recipe_name: str,
    out: Path,
    architecture: str | None,
    size: int | None,
    steps: int | None,
    batch: int | None,
    folds: int | None,
    minutes: float | None,
    start: Path | None,
    from_scratch: bool,
    seed: int,
    photos: Path | None,
    threads: int | None,
) -> None:
    """Train a network on the `train` split of LABELS."""
    recipe = RECIPES[recipe_name]
    if (architecture or size) and recipe.task != "classifier":
        raise click.UsageError("--architecture and --size are not for the gate or the grader.")

    import torch

    from eyepost_calibration.datasets.labels import read_label_files
    from eyepost_training import distributed, run
    from eyepost_training.cross_validation import cross_validate

    if threads:
        torch.set_num_threads(threads)
    recipe = dataclasses.replace(
        recipe,
        architecture=architecture or recipe.architecture,
        input_size=size or recipe.input_size,
        steps=steps or recipe.steps,
        batch_size=batch or recipe.batch_size,
    )
    labels, settings = (
        read_label_files(label_files, photos),
        run.RunSettings(out, seed, minutes, not from_scratch, start),
    )
    with distributed.process_group():
        if folds:
            metrics = cross_validate(recipe, labels, settings, folds)
            summary = "\n".join(f"{name}: {mean:.3f} ± {std:.3f}" for name, (mean, std) in metrics.items())
        else:
            summary = str(run.train_recipe(recipe, labels, settings))
        distributed.run_on_rank_zero(lambda: click.echo(summary))
