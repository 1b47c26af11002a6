"""From `eyepost train` to a signed bundle in a running appliance, following docs/engineer.md."""

import json

import pytest
from safetensors.torch import load_file, save_file

from eyepost import Screener
from eyepost.bundle.archive import Bundle
from support.cli import run_cli
from support.images import make_jpeg
from support.polling import wait_until

TIMM_CONFIG = 'architecture = "resnet10t"\nsize = 160\npreparation = "even"\n'
TIMM_CONFIG += "mean = [0.485, 0.456, 0.406]\nstd = [0.229, 0.224, 0.225]\n"


@pytest.fixture(scope="module")
def run_directory(label_file, tmp_path_factory):
    runs_directory = tmp_path_factory.mktemp("runs")
    run_cli(
        "train",
        label_file,
        "--recipe=timm",
        "--architecture=resnet10t",
        "--size=160",
        "--steps=80",
        "--threads=1",
        "--from-scratch",
        "--out",
        runs_directory,
    )
    run_cli(
        "calibrate",
        label_file,
        "--grader",
        runs_directory / "timm",
        "--count=12",
        "--out",
        runs_directory / "calibration.json",
    )
    return runs_directory / "timm"


@pytest.fixture
def weights(run_directory):
    return {
        name.removeprefix("body."): tensor for name, tensor in load_file(run_directory / "weights.safetensors").items()
    }


def run_export(label_file, run_directory, output_path, *options, **keywords):
    return run_cli(
        "export",
        label_file,
        "--calibration",
        run_directory.parent / "calibration.json",
        "--out",
        output_path,
        *options,
        **keywords,
    )


def test_export_grader_from_bundle_refits_thresholds_and_keeps_weights(label_file, tmp_path):
    shipped = Bundle()
    run_cli("calibrate", label_file, "--grader", shipped.path, "--count=8", "--out", tmp_path / "calibration.json")
    run_export(
        label_file, tmp_path / "run", tmp_path / "refitted.eyepost", "--grader", shipped.path, "--prevalence=0.3"
    )
    refitted = Bundle(tmp_path / "refitted.eyepost")
    assert refitted.read_member("grader/float.onnx") == shipped.read_member("grader/float.onnx")
    assert refitted.manifest.thresholds.prevalence == 0.3
    assert refitted.manifest.drift_baselines == shipped.manifest.drift_baselines


def test_trained_bundle_installs_grades_and_rolls_back(label_file, run_directory, running_appliance, tmp_path):
    shipped, bundle = running_appliance.get_status()["model"], tmp_path / "mine.eyepost"
    run_export(label_file, run_directory, bundle, "--grader", run_directory)
    assert "Every graph passes" in bundle.with_suffix(".html").read_text()
    run_cli("bundle", "keygen", tmp_path / "key")
    run_cli("bundle", "sign", bundle, "--key", tmp_path / "key")
    run_cli("bundle", "trust", tmp_path / "key.pub", "--data", running_appliance.data_directory)
    run_cli("bundle", "install", bundle, "--data", running_appliance.data_directory)
    wait_until(lambda: running_appliance.get_status()["model"].startswith("mine-1"))
    for name, index, refer in (("1_L.jpg", 4, False), ("2_L.jpg", 19, True)):
        photo = running_appliance.write_and_wait(name, (label_file.parent / f"test/{index}.jpg").read_bytes())
        assert (photo["refer"], photo["macular_risk"], photo["model"]) == (refer, None, Bundle(bundle).id)
    assert running_appliance.get().status_code == 200
    run_cli("bundle", "rollback", "--data", running_appliance.data_directory)
    wait_until(lambda: running_appliance.get_status()["model"] == shipped)


def test_export_keeps_sensitive_layers_in_fp32(label_file, run_directory, weights, tmp_path):
    # The FP32 function is unchanged, but four channels now have outlier ranges, as in EfficientNet.
    for name in ("conv1.1.weight", "conv1.1.bias"):
        weights[name][:4] *= 2000
    weights["conv1.3.weight"][:, :4] /= 2000
    save_file(weights, tmp_path / "net.safetensors")
    (tmp_path / "net.toml").write_text(TIMM_CONFIG + 'output = "softmax"')
    output_path = tmp_path / "net.eyepost"
    assert (
        "of referral decisions"
        in run_export(
            label_file, run_directory, output_path, "--grader", tmp_path / "net.toml", "--no-mend", exit_code=1
        ).stderr
    )
    assert not output_path.exists()
    assert "Refused" in output_path.with_suffix(".html").read_text()
    run_export(label_file, run_directory, output_path, "--grader", tmp_path / "net.toml")
    manifest = Bundle(output_path).manifest
    for target in ("cpu", "tensorrt"):
        float_layers = manifest.networks["grader"].float_layers[target]
        assert 1 <= len(float_layers) <= 2
        assert all("/conv1/conv1." in layer for layer in float_layers)
        assert manifest.metrics[target]["newly_referred"] == manifest.metrics[target]["no_longer_referred"] == 0


def test_export_third_party_gate_scores_quality_and_shipped_gate_gives_anatomy(
    label_file, run_directory, weights, tmp_path
):
    weights["fc.weight"], weights["fc.bias"] = weights["fc.weight"][:1] * 0, weights["fc.bias"][:1] * 0 + 1
    save_file(weights, tmp_path / "gate.safetensors")
    (tmp_path / "gate.toml").write_text(TIMM_CONFIG + 'output = "binary"')
    run_export(label_file, run_directory, tmp_path / "g.eyepost", "--gate", tmp_path / "gate.safetensors")
    (tmp_path / "photo").write_bytes(make_jpeg())
    result = Screener(tmp_path / "g.eyepost").grade(tmp_path / "photo")
    assert (result.status, result.eye, result.gradeability) == ("graded", "left", pytest.approx(0.731, abs=1e-3))


def test_calibrate_default_method_has_the_lowest_error(run_directory):
    (table,) = json.loads((run_directory.parent / "calibration.json").read_text())["networks"].values()
    assert set(table["errors"]) == {"minmax", "percentile", "halfway", "entropy"}
    assert table["errors"][table["method"]] == min(table["errors"].values())
