"""Recipes: the hyperparameters of each training run, as data."""

from dataclasses import dataclass, replace
from typing import Literal

Augmentation = Literal["turn", "quarter-turn", "flip", "crop", "jitter", "brighten", "clahe", "camera"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The architecture, preprocessing, optimizer, schedule and augmentation of one training run."""

    name: str
    task: Literal["gate", "lesions", "grader", "teacher", "classifier"] = "classifier"
    input_size: int
    preprocessing: Literal["plain", "even", "median"] = "plain"
    init_from: str | None = None  # the recipe whose weights initialize this one
    teachers: tuple[str, ...] = ()  # the recipes whose networks it is distilled from

    steps: int = 0
    epochs: int = 0  # where no steps are given
    batch_size: int
    optimizer: Literal["AdamW", "Adam", "Adamax", "Muon"] = "AdamW"
    betas: tuple[float, float] = (0.9, 0.99)
    learning_rate: float
    backbone_lr_scale: float = 1.0  # for a teacher's pretrained layers
    warmup_steps: int = 40
    weight_decay: float = 0.05
    use_lr_schedule: bool = True  # warm-up, decay and weight averaging; else a constant rate and the last weights
    patience: int = 0  # stop after this many epochs without a lower validation loss, and keep the best weights
    freeze_batch_norm_from: float = 1.0  # the fraction of the run after which batch statistics are frozen

    # For classifiers; `architecture` for teachers too.
    architecture: str = ""  # a timm model, or "dla"
    unit_range: bool = False  # pixels scaled to 0..1, in place of the architecture's own mean and std
    dropout: float = 0.2
    grades: tuple[int, ...] | None = (0, 1, 2, 3, 4)  # the lowest grade of each class; None for a quality classifier
    output: Literal["softmax", "multi-label", "binary"] = "softmax"
    losses: tuple[Literal["entropy", "kappa"], ...] = ("entropy",)
    augmentations: tuple[Augmentation, ...] = ("turn", "flip", "camera")


_TEACHER = Recipe(
    name="", task="teacher", input_size=768, preprocessing="even", batch_size=16, learning_rate=8e-4, warmup_steps=200
)
_EYEPOST_RECIPES = (
    Recipe(name="landmarks", task="gate", input_size=192, steps=600, batch_size=24, learning_rate=1.5e-3),
    Recipe(
        name="gate", task="gate", input_size=192, init_from="landmarks", steps=4500, batch_size=24, learning_rate=1e-3
    ),
    Recipe(
        name="lesions",
        task="lesions",
        input_size=640,
        preprocessing="even",
        steps=1500,
        batch_size=8,
        learning_rate=1.2e-3,
    ),
    Recipe(
        name="grader",
        task="grader",
        input_size=640,
        preprocessing="even",
        init_from="lesions",
        steps=8000,
        batch_size=18,
        learning_rate=3e-4,
        freeze_batch_norm_from=0.1,
    ),
    replace(
        _TEACHER, name="teacher-convnext", architecture="convnext_tiny.fb_in22k", steps=3500, backbone_lr_scale=0.2
    ),
    replace(
        _TEACHER,
        name="teacher-dinov2",
        architecture="vit_small_patch14_dinov2.lvd142m",
        steps=3500,
        backbone_lr_scale=0.05,
    ),
    Recipe(
        name="distilled-grader",
        task="grader",
        input_size=640,
        preprocessing="even",
        teachers=("teacher-convnext", "teacher-dinov2"),
        steps=9000,
        batch_size=64,
        optimizer="Muon",
        learning_rate=2e-3,
        warmup_steps=100,
    ),
    Recipe(
        name="distilled-gate",
        task="gate",
        input_size=192,
        init_from="gate",
        teachers=("teacher-convnext",),
        steps=3000,
        batch_size=24,
        learning_rate=5e-4,
    ),
    Recipe(
        name="timm",
        input_size=384,
        preprocessing="even",
        steps=1000,
        batch_size=16,
        learning_rate=5e-4,
        architecture="resnet18.tv_in1k",
    ),
)

# What the papers share. docs/recipes.md says which values a paper leaves open.
_PAPER = Recipe(
    name="",
    input_size=512,
    epochs=100,
    batch_size=16,
    optimizer="Adam",
    betas=(0.9, 0.999),
    learning_rate=5e-4,
    weight_decay=0,
    use_lr_schedule=False,
    augmentations=("turn", "flip"),
)
_TAIPEI = replace(
    _PAPER, epochs=200, batch_size=36, losses=("entropy", "kappa"), augmentations=("turn", "crop", "jitter", "clahe")
)
_PUBLISHED_RECIPES = (
    replace(_TAIPEI, name="inception-v3", architecture="inception_v3.tv_in1k", batch_size=48),
    replace(_TAIPEI, name="resnet101", architecture="resnet101.tv_in1k"),
    replace(_TAIPEI, name="densenet121", architecture="densenet121.ra_in1k"),
    replace(_PAPER, name="any-dr", architecture="resnet18.tv_in1k", grades=(0, 1), output="binary"),
    replace(_PAPER, name="dla", architecture="dla", input_size=640, dropout=0, grades=(0, 1, 2, 3), losses=("kappa",)),
    replace(
        _PAPER,
        name="dlifs",
        architecture="inception_resnet_v2.tf_in1k",
        unit_range=True,
        epochs=180,
        patience=60,
        grades=None,
        output="binary",
        augmentations=("flip", "quarter-turn", "brighten"),
    ),
    replace(
        _PAPER,
        name="efficientnet-b0-multilabel",
        architecture="efficientnet_b0.ra_in1k",
        input_size=256,
        preprocessing="median",
        optimizer="Adamax",
        learning_rate=2e-3,
        dropout=0.4,
        output="multi-label",
        augmentations=("crop", "turn", "flip"),
    ),
)

RECIPES = {recipe.name: recipe for recipe in (*_EYEPOST_RECIPES, *_PUBLISHED_RECIPES)}
