"""Eyepost's own recipes, weight loading and resuming."""

import dataclasses
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from eyepost.errors import EyepostError
from eyepost.imaging import samples
from eyepost_calibration.datasets.labels import read_labels
from eyepost_export.model_import.loader import load_network
from eyepost_training import curves, run
from eyepost_training.layers import ConvNorm
from eyepost_training.loop import CHECKPOINT_FILE_NAME
from eyepost_training.networks import Gate, Grader
from eyepost_training.recipes import RECIPES
from eyepost_training.tasks.gate import GateTask
from support.images import add_lesions, make_image

STORED_RUN_CONFIG_KEYS = (
    "name task side preparation start teachers steps epochs batch optimiser betas learning_rate backbone_lr_scale "
    "warmup_steps weight_decay annealed patience freeze_norms_from architecture unit_range dropout grades output "
    "losses augmentations seed pretrained photos"
)


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    """Labels with masks and landmarks. The test split's photo is an empty file, so opening it would fail."""
    directory, healthy = tmp_path_factory.mktemp("masked"), cv2.resize(make_image(), (700, 700))
    diseased = add_lesions(healthy, 40)
    difference = diseased[..., 1].astype(int) - healthy[..., 1]
    cv2.imwrite(str(directory / "mask.png"), np.uint8(3 * (difference < -12) + 12 * (difference > 12)))
    rows = ["file,eye,grade,split,disc_x,disc_y,fovea_x,fovea_y,mask", "held.jpg,left,0,test,,,,,"]
    (directory / "held.jpg").write_bytes(b"")
    for split in ("train", "val"):
        for name, photo, cells in (
            ("a", healthy, f"0,{split},0.16,0.45,0.5,0.5,"),
            ("b", diseased, f"3,{split},,,,,mask.png"),
        ):
            (directory / f"{split}{name}.jpg").write_bytes(samples.encode_jpeg(photo))
            rows.append(f"{split}{name}.jpg,left,{cells}")
    (directory / "labels.csv").write_text("\n".join(rows))
    return read_labels(directory / "labels.csv")


@pytest.mark.parametrize(("name", "batch_size", "metric_name"), [("gate", 40, "side"), ("grader", 2, "haemorrhage AP")])
def test_train_staged_recipe_trains_its_prerequisite_and_exports(
    labels, tmp_path, monkeypatch, name, batch_size, metric_name
):
    for stage in (name, RECIPES[name].init_from):
        monkeypatch.setitem(RECIPES, stage, dataclasses.replace(RECIPES[stage], steps=2, batch_size=batch_size))
    directory = run.train_recipe(RECIPES[name], labels, run.RunSettings(tmp_path, pretrained=False))
    last_row = json.loads((directory / "curve.jsonl").read_text().splitlines()[-1])
    assert np.isfinite(last_row["loss"])
    assert any(key.endswith(metric_name) for key in last_row)
    network = load_network(directory, as_gate=name == "gate")
    assert (network.role, network.spec.provenance["steps"], sum(network.spec.provenance["photos"].values())) == (
        name,
        2,
        2,
    )


def test_train_distilled_recipes_train_their_teachers_first(labels, tmp_path, monkeypatch):
    names = ("teacher-convnext", "teacher-dinov2", "distilled-grader", "landmarks", "gate", "distilled-gate")
    for name in names:
        batch_size = 1 if RECIPES[name].task == "teacher" else 4
        monkeypatch.setitem(RECIPES, name, dataclasses.replace(RECIPES[name], steps=1, batch_size=batch_size))
    for role in ("grader", "gate"):
        directory = run.train_recipe(
            RECIPES[f"distilled-{role}"], labels[:3], run.RunSettings(tmp_path, pretrained=False)
        )
        network = load_network(directory, as_gate=role == "gate")
        assert network.role == role
        assert network.spec.provenance["teachers"][0] == "convnext_tiny.fb_in22k"
    assert all(np.isfinite(curves.read_curve(tmp_path / name)[-1]["loss"]) for name in names)
    assert (
        tmp_path / "distilled-grader" / run.WEIGHTS_FILE_NAME
    ).stat().st_size < 7e6  # no teacher or projection is saved


def test_load_weights_grader_without_other_disease_keeps_its_scores(tmp_path):
    saved = Grader().eval()
    torch.nn.init.normal_(saved.head_features[1].weight)
    score_layers = ("head_features.1.", "head_counts.2.")
    state = {name: value[:6] if name.startswith(score_layers) else value for name, value in saved.state_dict().items()}
    save_file(state, tmp_path / "six_scores.safetensors")
    loaded, image = run.load_weights(Grader(), tmp_path / "six_scores.safetensors").eval(), torch.rand(1, 64, 64, 3)
    assert torch.allclose(loaded(255 * image)[0][:, :6], saved(255 * image)[0][:, :6])


def use_stored_landmark_keys(state):
    return {key.replace("head_landmarks.", "head_places."): tensor for key, tensor in state.items()}


def test_load_weights_head_places_keys_load_into_landmark_head(tmp_path):
    saved = Gate()
    save_file(state := use_stored_landmark_keys(saved.state_dict()), tmp_path / "gate.safetensors")
    assert "head_places.weight" in state
    loaded = run.load_weights(Gate(), tmp_path / "gate.safetensors")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("role", "network_class"), [("gate", Gate), ("grader", Grader)])
def test_load_weights_shipped_file_sets_every_parameter(role, network_class):
    path = Path(__file__).parents[2] / f"models/{role}.safetensors"
    loaded = use_stored_landmark_keys(run.load_weights(network_class(), path).state_dict())
    for key, tensor in use_stored_landmark_keys(load_file(path)).items():
        assert torch.equal(loaded[key].flatten()[: tensor.numel()], tensor.flatten())


@pytest.mark.parametrize("content", [b"", b"not a checkpoint", b"PK\x03\x04truncated", {"step": 3}, [1]])
def test_train_unreadable_checkpoint_raises_and_is_preserved(labels, tmp_path, content):
    (path := tmp_path / "landmarks" / CHECKPOINT_FILE_NAME).parent.mkdir()
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with pytest.raises(EyepostError, match="not a readable checkpoint"):
        run.train_recipe(RECIPES["landmarks"], labels[:2], run.RunSettings(tmp_path, pretrained=False))
    assert path.exists()


def test_train_resumed_run_equals_uninterrupted_run(labels, tmp_path, monkeypatch):
    recipe = dataclasses.replace(RECIPES["landmarks"], steps=4, batch_size=4)
    uninterrupted = run.train_recipe(recipe, labels, run.RunSettings(tmp_path / "uninterrupted", pretrained=False))
    settings, sample_batch, calls = (
        run.RunSettings(tmp_path / "interrupted", pretrained=False),
        GateTask.sample_batch,
        iter(range(99)),
    )

    def interrupt_third_step(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return sample_batch(*arguments)

    monkeypatch.setattr(GateTask, "sample_batch", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        run.train_recipe(recipe, labels, settings)
    with pytest.raises(EyepostError, match="other settings"):
        run.train_recipe(recipe, labels, dataclasses.replace(settings, seed=1))
    run_config = json.loads((tmp_path / "interrupted/landmarks/run.json").read_text())
    assert " ".join(run_config) == STORED_RUN_CONFIG_KEYS
    checkpoint = torch.load(checkpoint_path := tmp_path / "interrupted/landmarks" / CHECKPOINT_FILE_NAME)
    assert set(checkpoint) == {"network", "task", "average", "optimiser", "step", "progress", "best"}
    checkpoint |= {key: use_stored_landmark_keys(checkpoint[key]) for key in ("network", "average")}
    torch.save(checkpoint, checkpoint_path)
    resumed = load_file(run.train_recipe(recipe, labels, settings) / run.WEIGHTS_FILE_NAME)
    assert next(calls) == 5
    assert all(
        torch.allclose(resumed[name], tensor, atol=1e-6)
        for name, tensor in load_file(uninterrupted / run.WEIGHTS_FILE_NAME).items()
    )


def test_conv_norm_frozen_statistics_fold_with_equal_outputs_and_gradients():
    torch.manual_seed(0)
    layer, x = ConvNorm(3, 8, 3, 2), torch.randn(4, 3, 16, 16)
    layer(3 * x + 1)
    layer[1].eval()
    folded, unfolded = layer(x), layer[1](layer[0](x))
    assert torch.allclose(folded, unfolded, atol=1e-5)
    gradients = [torch.autograd.grad(output.square().mean(), list(layer.parameters())) for output in (folded, unfolded)]
    assert all(torch.allclose(*pair, atol=1e-5) for pair in zip(*gradients, strict=True))
