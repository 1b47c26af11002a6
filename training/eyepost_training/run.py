"""Run one recipe, from labels to a run directory that `eyepost export` accepts."""

import copy
import dataclasses
import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from eyepost.errors import EyepostError
from eyepost.imaging.fundus_image import FIELD_CROP_SIZE
from eyepost.output_schema import GATE_SCORES, GRADER_SCORES
from eyepost_calibration.datasets.labels import Label, filter_by_split
from eyepost_export.model_import.model_config import CONFIG_FILE_NAME, ModelConfig
from eyepost_export.model_import.tracing import trace_module
from eyepost_training import distributed
from eyepost_training.acceleration import DEVICE
from eyepost_training.classifiers import Classifier
from eyepost_training.dataset import load_examples
from eyepost_training.loop import CHECKPOINT_FILE_NAME, TrainingLoop
from eyepost_training.networks import Gate, Grader
from eyepost_training.recipes import RECIPES, Recipe
from eyepost_training.tasks.classifier import ClassifierTask
from eyepost_training.tasks.gate import GateTask
from eyepost_training.tasks.gate_distillation import GateDistillationTask
from eyepost_training.tasks.grader import CROP_SIZE, GraderTask
from eyepost_training.tasks.grader_distillation import DistillationTask
from eyepost_training.tasks.protocol import Task
from eyepost_training.teachers import build_teacher_trunk
from eyepost_training.trunk import PRETRAINED_MODEL, Trunk, initialize_from_pretrained

log = logging.getLogger(__name__)

WEIGHTS_FILE_NAME = "weights.safetensors"
Network = Gate | Grader | Classifier
# The keys in `run.json` of the `Recipe` fields that are stored under another name.
_STORED_RECIPE_KEYS = {
    "input_size": "side",
    "preprocessing": "preparation",
    "init_from": "start",
    "batch_size": "batch",
    "optimizer": "optimiser",
    "use_lr_schedule": "annealed",
    "freeze_batch_norm_from": "freeze_norms_from",
}


@dataclass(frozen=True)
class RunSettings:
    """The options of `eyepost train` that are not part of a recipe."""

    runs_directory: Path
    seed: int = 0
    minutes: float | None = None
    pretrained: bool = True
    init_from: Path | None = None  # initial weights, in place of the recipe's `init_from` stage


def train_recipe(recipe: Recipe, labels: Sequence[Label], settings: RunSettings) -> Path:
    """Train `recipe`, after any missing prerequisite stage, and return its run directory.

    An interrupted run is resumed from its checkpoint. Collective: every rank must call this.
    """
    directory = settings.runs_directory / recipe.name
    distributed.run_on_rank_zero(lambda: _check_resume_config(directory, recipe, labels, settings))
    init_from = settings.init_from or (
        _train_prerequisite(recipe.init_from, labels, settings) if recipe.init_from else None
    )
    teacher_weights = {name: _train_prerequisite(name, labels, settings) for name in recipe.teachers}
    teachers = [_load_teacher(RECIPES[name], path) for name, path in teacher_weights.items()]
    torch.manual_seed(settings.seed)
    torch.backends.cudnn.benchmark = True
    pretrained = settings.pretrained and recipe.architecture != "dla"
    network = build_network(recipe, pretrained and not init_from and distributed.get_rank() == 0)
    task, photo_counts = _build_task(recipe, labels, teachers)

    def initialize_weights() -> dict[str, Any]:
        if init_from:
            load_weights(network, init_from)
        elif pretrained and isinstance(trunk := getattr(network, "trunk", None), Trunk):
            inputs = task.sample_batch(64, np.random.default_rng(settings.seed))[0]
            initialize_from_pretrained(trunk, network.normalization(inputs.to(DEVICE)))
        return network.state_dict()

    network.load_state_dict(distributed.run_on_rank_zero(initialize_weights))
    if init_from and isinstance(task, GateTask):
        task.pseudo_label_landmarks(network.eval().to(DEVICE))
    if isinstance(network, Grader):
        _compile_trunk(network)
    loop = TrainingLoop(network, task, recipe, directory, settings.seed, settings.minutes)
    trained = loop.run_training()
    pretrained_model = (recipe.architecture or PRETRAINED_MODEL) if pretrained else "none"
    provenance = {
        "recipe": recipe.name,
        "steps": loop.step,
        "seed": settings.seed,
        "parent": pretrained_model,
        "photos": photo_counts,
    }
    if recipe.teachers:
        provenance["teachers"] = [RECIPES[name].architecture for name in recipe.teachers]
    distributed.run_on_rank_zero(lambda: save_network(trained, recipe, directory, provenance))
    return directory


def _train_prerequisite(name: str, labels: Sequence[Label], settings: RunSettings) -> Path:
    """Return the path of recipe `name`'s weights, after training it to its full length if they do not exist."""
    path = settings.runs_directory / name / WEIGHTS_FILE_NAME
    if not distributed.run_on_rank_zero(path.exists):
        train_recipe(RECIPES[name], labels, dataclasses.replace(settings, minutes=None, init_from=None))
    return path


def _load_teacher(recipe: Recipe, path: Path) -> Any:
    teacher = build_network(recipe, pretrained=False)
    teacher.load_state_dict(distributed.run_on_rank_zero(lambda: load_weights(teacher, path).state_dict()))
    teacher.eval().requires_grad_(False).to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    _compile_trunk(teacher)
    return teacher


def _compile_trunk(network: Any) -> None:
    if DEVICE == "cuda":
        network.trunk.compile(dynamic=False)


def build_network(recipe: Recipe, pretrained: bool) -> Network:
    """Construct the network of `recipe`; with `pretrained`, timm downloads the weights of its `architecture`."""
    if recipe.task == "classifier":
        return Classifier(recipe, pretrained)
    if recipe.task == "teacher":
        return Grader(build_teacher_trunk(recipe.architecture, pretrained))
    return Gate() if recipe.task == "gate" else Grader()


def load_weights(network: Network, path: Path) -> Network:
    """Load `path` into `network`. A grader that was saved without `other_disease` gets that output untrained."""
    try:
        state = load_file(path)
        for name, initial in network.state_dict().items():
            is_score_layer = name.startswith(("head_features.1.", "head_counts.2."))
            if is_score_layer and name in state and len(state[name]) == len(GRADER_SCORES) - 1:
                state[name] = torch.cat([state[name], initial[-1:]])
        network.load_state_dict(state)
    except (SafetensorError, RuntimeError) as error:
        raise EyepostError(f"{path} does not hold weights for this recipe.") from error
    return network


def save_network(network: Any, recipe: Recipe, directory: Path, provenance: dict[str, Any]) -> None:
    """Write the weights and, except for a teacher, the ONNX graph and its model config."""
    save_file(
        {name: tensor.contiguous() for name, tensor in network.state_dict().items()}, directory / WEIGHTS_FILE_NAME
    )
    if recipe.task == "teacher":
        return
    body, normalization = copy.deepcopy(network), network.normalization
    body.normalization = torch.nn.Identity()
    onnx.save(trace_module(body, recipe.input_size, network.output_names), directory / "network.onnx")
    config = ModelConfig(
        file="network.onnx",
        input_size=recipe.input_size,
        preprocessing=recipe.preprocessing,
        channels="rgb" if normalization.rgb else "bgr",
        scale=normalization.scale,
        mean=normalization.mean,
        std=normalization.std,
        output=recipe.output if recipe.task == "classifier" else "named",
        grades=recipe.grades if recipe.task == "classifier" else None,
        scores={"classifier": (), "gate": GATE_SCORES}.get(recipe.task, GRADER_SCORES),
        provenance=provenance,
    )
    (directory / CONFIG_FILE_NAME).write_bytes(b"format = 1\n" + msgspec.toml.encode(config))


def _check_resume_config(directory: Path, recipe: Recipe, labels: Sequence[Label], settings: RunSettings) -> None:
    """Write `run.json`; raise `EyepostError` if `directory` holds a checkpoint from a different configuration."""
    run_config = {_STORED_RECIPE_KEYS.get(name, name): value for name, value in dataclasses.asdict(recipe).items()}
    run_config |= {"seed": settings.seed, "pretrained": settings.pretrained}
    run_config |= {
        "start": str(settings.init_from or recipe.init_from),
        "photos": len(filter_by_split(labels, "train")),
    }
    config_path = directory / "run.json"
    if (
        (directory / CHECKPOINT_FILE_NAME).exists()
        and config_path.exists()
        and config_path.read_bytes() != json.dumps(run_config).encode()
    ):
        raise EyepostError(f"{directory} holds a run with other settings or photos. Remove it, or give another --out.")
    directory.mkdir(parents=True, exist_ok=True)
    config_path.write_text(json.dumps(run_config))


def _get_crop_size(recipe: Recipe) -> int:
    """Return the size from which the appliance makes this network's input, or a larger one to zoom into."""
    if recipe.teachers or recipe.task in ("lesions", "grader", "teacher"):
        return CROP_SIZE
    size = max(FIELD_CROP_SIZE, recipe.input_size)
    while size >= 2 * recipe.input_size and recipe.preprocessing != "median":
        size //= 2
    return size


def _build_task(recipe: Recipe, labels: Sequence[Label], teachers: Sequence[Grader]) -> tuple[Task, dict[str, int]]:
    """Return the task, and the number of training photos from each source."""
    train_set, val_set = (
        load_examples(filter_by_split(labels, split), _get_crop_size(recipe)) for split in ("train", "val")
    )
    if not train_set:
        raise EyepostError("The label files name no photo in the split 'train'.")
    photo_counts = dict(Counter(example.label.source for example in train_set))
    if recipe.task == "gate" and teachers:
        return GateDistillationTask(train_set, val_set, recipe.input_size, teachers[0]), photo_counts
    if recipe.task == "gate":
        return GateTask(train_set, val_set, recipe.input_size), photo_counts
    if recipe.task == "classifier":
        return ClassifierTask(train_set, val_set, recipe), photo_counts
    if teachers:
        return DistillationTask(train_set, val_set, recipe, teachers), photo_counts
    return GraderTask(train_set, val_set, recipe), photo_counts
