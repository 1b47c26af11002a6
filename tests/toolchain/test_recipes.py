"""The published recipes, and the training loop's cross-validation, early stopping and distributed training."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import cohen_kappa_score

from eyepost.imaging.fundus_image import load_fundus_image
from eyepost.inference.backends.cpu import CpuBackend
from eyepost_calibration.datasets.labels import read_labels
from eyepost_export.model_import.loader import load_network
from eyepost_training import curves, run
from eyepost_training.classifiers import Classifier
from eyepost_training.recipes import RECIPES
from eyepost_training.tasks.classifier import ClassifierTask, compute_kappa_loss
from support.cli import read_csv, run_cli
from support.images import make_jpeg

GRADE_SCORES = ("over_0", "over_1", "over_2", "over_3")
SMALL_RUN_OPTIONS = ["--recipe=dla", "--size=128", "--batch=8", "--threads=1"]


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("inception-v3", GRADE_SCORES),
        ("resnet101", GRADE_SCORES),
        ("densenet121", GRADE_SCORES),
        ("any-dr", GRADE_SCORES[:1]),
        ("dla", GRADE_SCORES[:3]),
        ("dlifs", ("gradable",)),
        ("efficientnet-b0-multilabel", GRADE_SCORES),
    ],
)
def test_train_published_recipe_exports_only_its_own_scores(label_file, tmp_path, name, scores):
    recipe = dataclasses.replace(RECIPES[name], input_size=128, steps=1, batch_size=3)
    directory = run.train_recipe(recipe, read_labels(label_file)[:8], run.RunSettings(tmp_path, pretrained=False))
    assert np.isfinite(curves.read_curve(directory)[-1]["validation loss"])
    assert (directory / "curve.png").stat().st_size
    network = load_network(directory, as_gate=name == "dlifs")
    assert network.spec.scores == scores
    pixels = load_fundus_image(make_jpeg()).make_network_input(recipe.preprocessing, 128)
    outputs = CpuBackend({network.role: network.model.SerializeToString()}, "float").run_network(network.role, pixels)
    assert outputs["scores"].shape == (len(scores),)
    assert "heat" in outputs or name == "dla"  # at this size, DLA's last feature map is 1x1


def test_dla_architecture_matches_the_paper():
    body = Classifier(RECIPES["dla"], False).body
    assert sum(isinstance(module, torch.nn.Conv2d) for module in body.modules()) == 14
    assert body[:7](torch.zeros(1, 3, 640, 640)).shape == (1, 64, 5, 5)


def test_compute_kappa_loss_one_hot_input_equals_one_minus_kappa():
    true_grades, predicted_grades = np.random.default_rng(0).integers(5, size=(2, 50))
    predicted_grades[:30] = true_grades[:30]
    loss = compute_kappa_loss(torch.eye(5)[predicted_grades], torch.eye(5)[true_grades])
    assert 1 - loss.item() == pytest.approx(
        cohen_kappa_score(true_grades, predicted_grades, weights="quadratic"), abs=1e-5
    )


def test_train_early_stopping_saves_the_best_weights(label_file, tmp_path, monkeypatch):
    losses, weights = iter([3, 1, 2, 2, 0]), []

    def validate_network(_, network):
        weights.append(network.state_dict())
        return {"validation loss": next(losses)}

    monkeypatch.setattr(ClassifierTask, "validate_network", validate_network)
    recipe = dataclasses.replace(RECIPES["dla"], input_size=128, batch_size=4, epochs=50, patience=2)
    saved_weights = load_file(
        run.train_recipe(recipe, read_labels(label_file)[:8], run.RunSettings(tmp_path)) / run.WEIGHTS_FILE_NAME
    )
    assert len(weights) == 4
    assert all(torch.equal(saved_weights[name], tensor) for name, tensor in weights[1].items())


def test_train_folds_partition_patients_and_exclude_test_split(label_file, tmp_path):
    assert (
        "AUC: " in run_cli("train", label_file, *SMALL_RUN_OPTIONS, "--steps=2", "--folds=3", "--out", tmp_path).stdout
    )
    held_out_files = [row["file"] for fold in (1, 2, 3) for row in read_csv(tmp_path / f"fold-{fold}/dla/val.csv")]
    assert sorted(held_out_files) == sorted(
        str(label.path) for label in read_labels(label_file) if label.split != "test"
    )


RECORD_WEIGHTS_SCRIPT = """
import os, pathlib, sys
from eyepost.cli import main
from eyepost_training.loop import TrainingLoop
run_training = TrainingLoop.run_training
def record_weights(loop):
    network = run_training(loop)
    total = sum(weights.double().abs().sum().item() for weights in network.parameters())
    pathlib.Path(sys.argv[-1], os.environ["RANK"]).write_text(f"[{total}, {loop.step}]")
    return network
TrainingLoop.run_training = record_weights
main()
"""


TASK_STATE_SCRIPT = """
import pathlib, sys, torch
from eyepost_training import distributed
from eyepost_training.loop import TrainingLoop
from eyepost_training.recipes import Recipe
class Task:
    state = torch.nn.ParameterDict({"used": torch.zeros(1), "unused": torch.ones(1)})
    state.register_buffer("batch_sum", torch.zeros(1))
    def __len__(self): return 2
    def sample_batch(self, batch_size, rng): return [torch.tensor([(1.0, -3.0)[distributed.get_rank()]])]
    def compute_loss(self, network, batch):
        self.state.batch_sum += batch[0]
        return ((network.bias + self.state["used"]) * batch[0]).sum()  # bypasses `forward`, as distillation does
    def validate_network(self, network): return {}
network, directory = torch.nn.Linear(1, 1), pathlib.Path(sys.argv[1])
torch.nn.init.zeros_(network.bias)
recipe = Recipe(name="test", input_size=1, steps=3, batch_size=2, learning_rate=0.1, use_lr_schedule=False)
with distributed.process_group():
    TrainingLoop(network, Task(), recipe, directory, 0, None).run_training()
    values = network.bias, Task.state["used"], Task.state["unused"], Task.state.batch_sum
    (directory / str(distributed.get_rank())).write_text(str([value.item() for value in values]))
"""


def run_on_two_ranks(directory, script, *arguments):
    (script_path := directory / "script.py").write_text(script)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    process = subprocess.run([*launcher, "--", script_path, *arguments], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_training_loop_two_ranks_average_task_gradients_and_keep_own_buffers(tmp_path):
    run_on_two_ranks(tmp_path, TASK_STATE_SCRIPT, tmp_path)
    # The mean gradient is -1, so each of Adam's three steps adds the learning rate; rank 0's alone would subtract it.
    for rank, batch_sum in (("0", 3), ("1", -9)):
        assert json.loads((tmp_path / rank).read_text()) == pytest.approx([0.3, 0.3, 1, batch_sum], abs=1e-5)


def test_train_two_ranks_end_with_identical_weights(label_file, tmp_path):
    arguments = "train", label_file, *SMALL_RUN_OPTIONS, "--minutes=0.05", "--out", tmp_path
    assert run_on_two_ranks(tmp_path, RECORD_WEIGHTS_SCRIPT, *arguments) == f"{tmp_path / 'dla'}\n"
    rank_zero, rank_one = (json.loads((tmp_path / rank).read_text()) for rank in "01")
    assert rank_zero == rank_one
    steps = [row["step"] for row in curves.read_curve(tmp_path / "dla")]
    assert steps == sorted(set(steps))
    assert steps[-1] == rank_zero[1] > 1
