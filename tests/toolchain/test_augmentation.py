"""The gate's and the grader's augmentation, and its targets."""

import dataclasses

import cv2
import numpy as np
import pytest
import torch

from eyepost import Screener
from eyepost.imaging import samples
from eyepost.imaging.degradations import convert_to_uint8
from eyepost.imaging.fundus_image import load_fundus_image
from eyepost.imaging.preprocessing import normalize_illumination as appliance_normalize_illumination
from eyepost.output_schema import GATE_SCORES
from eyepost_calibration.datasets.labels import Label
from eyepost_training.augmentation import gate_augmentation, hard_negatives
from eyepost_training.augmentation.batched_preprocessing import normalize_illumination
from eyepost_training.augmentation.grader_augmentation import SampleComposer
from eyepost_training.augmentation.jpeg_simulation import simulate_jpeg
from eyepost_training.dataset import TrainingExample
from eyepost_training.device_dataset import DeviceDataset, make_score_targets
from eyepost_training.sampling import HardExampleSampler, compute_sampling_probabilities
from eyepost_training.tasks.gate_distillation import compute_gradable_targets
from support.images import add_lesions, make_image, make_jpeg


@pytest.fixture(scope="module")
def healthy():
    return TrainingExample(
        Label("a.jpg", "clinic", grade=0),
        load_fundus_image(make_jpeg()).crop,
        1400,
        None,
        np.array([[0.2, 0.5], [0.5, 0.5]]),
    )


@pytest.fixture(scope="module")
def diseased(healthy):
    image = add_lesions(healthy.crop.pixels, 40)
    change = image[..., 1].astype(int) - healthy.crop.pixels[..., 1]
    bits = np.uint8(3 * (change < -12) + 12 * (change > 12))
    return TrainingExample(
        Label("b.jpg", "clinic", grade=2), dataclasses.replace(healthy.crop, pixels=image), 1400, bits, None
    )


def compose_samples(examples, indices, paste_probability=0, mix_probability=0):
    torch.manual_seed(0)
    composer = SampleComposer(DeviceDataset(examples, 640), examples, 80, overlay_count=4)
    return composer.compose_samples(indices, paste_probability, mix_probability, np.random.default_rng(0))


def to_batch(image):
    return torch.from_numpy(np.atleast_3d(image)).permute(2, 0, 1)[None].float()


@pytest.mark.parametrize("fovea", [(0.5, 0.5), (0.99, 0.01), None])
def test_compose_samples_healthy_eye_keeps_zero_targets(healthy, fovea):
    samples = compose_samples(
        [dataclasses.replace(healthy, landmarks=fovea and np.array([(0.2, 0.5), fovea]))], [0] * 3
    )
    assert samples.pixels.isfinite().all()
    assert samples.weights.all()
    assert not samples.targets.any()
    assert not samples.lesions.any()


def test_compose_samples_pasted_lesions_set_grade_and_lesion_maps(healthy, diseased):
    samples = compose_samples([healthy, diseased], [0] * 4, paste_probability=1)
    has_kind = samples.lesions.amax((2, 3)) > 0
    assert has_kind.any(1).all()
    assert samples.targets[:, 0].all()
    assert torch.equal(samples.targets[:, 1] > 0, has_kind[:, 1:].any(1))
    assert not samples.is_original.any()


def test_compose_samples_mixed_region_leaves_only_the_recipient_unlabelled(healthy, diseased):
    samples = compose_samples([healthy, diseased], [0, 1], mix_probability=1)
    assert samples.weights.any(1).tolist() == [False, True]
    assert samples.lesions.isnan().flatten(1).all(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("fields", "targets", "weights"),
    [
        ({"grade": 1}, [1, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0.25]),
        ({"grade": 3}, [1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0.25]),
        (
            {"other_disease": 0, "cells": {"any_dr": "1", "other_disease": "0"}},
            [1, 0, 0, 0, 0, 0, 0],
            [1, 0, 0, 0, 0, 0, 1],
        ),
        ({"other_disease": 1, "cells": {"other_disease": "yes"}}, [0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0, 1]),
        ({"grade": 0, "cells": {"other_disease": ""}}, [0] * 7, [1, 1, 1, 1, 1, 1, 0]),
    ],
)
def test_make_score_targets_partial_label_weights_only_known_scores(fields, targets, weights):
    assert [values.tolist() for values in make_score_targets(Label("a", "clinic", **fields))] == [targets, weights]


@pytest.mark.parametrize("exposure", [1, 0.4])
def test_batched_normalize_illumination_matches_the_appliance(healthy, exposure):
    crop = dataclasses.replace(healthy.crop, pixels=cv2.convertScaleAbs(healthy.crop.pixels, alpha=exposure))
    batched = normalize_illumination(to_batch(crop.pixels), to_batch(crop.mask) / 255)
    assert (batched - to_batch(appliance_normalize_illumination(crop, 640))).abs().mean() < 0.5


def test_simulate_jpeg_error_follows_libjpeg(healthy):
    original = healthy.crop.pixels
    expected = to_batch(cv2.imdecode(cv2.imencode(".jpg", original, [cv2.IMWRITE_JPEG_QUALITY, 70])[1], 1))
    simulated = simulate_jpeg(to_batch(original), torch.full((1, 1, 1, 1), 70))
    assert (simulated - expected).abs().mean() < 0.6 * (to_batch(original) - expected).abs().mean()


def test_hard_example_sampler_high_loss_is_drawn_more_within_bounds(healthy):
    sampler = HardExampleSampler([healthy] * 10)
    for _ in range(20):
        sampler.record_losses(torch.arange(3), torch.tensor([100.0, 100, 0]), torch.tensor([True, False, True]))
    counts = np.bincount(sampler.sample_indices(20_000, np.random.default_rng(0)))
    assert counts[0] / counts[1] == pytest.approx(4, rel=0.1)
    assert counts[1] / counts[2] == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize(
    ("lost_cells", "expected"), [([], 1), ([(5, 5)], 1), ([(40, 40)], 0), ([(5, 5), (5, 70), (70, 5), (70, 70)], 0)]
)
def test_compute_gradable_targets_lost_macular_lesion_makes_photo_poor(lost_cells, expected):
    cells, before = [(5, 5), (5, 70), (70, 5), (70, 70), (40, 40)], torch.zeros(1, 4, 80, 80)
    before[0, 0, *zip(*cells, strict=True)] = 0.9
    after = before.clone()
    for row, column in lost_cells:
        after[0, 0, row, column] = 0
    assert compute_gradable_targets(before, after, torch.tensor([[0.5, 0.5]])).item() == expected


def test_compute_sampling_probabilities_sources_get_the_same_grade_distribution(healthy):
    counts = {
        ("hospital", 0): 20,
        ("hospital", 2): 200,
        ("screening", 0): 900,
        ("screening", 2): 30,
        ("screening", 4): 1,
    }
    keys = [key for key, count in counts.items() for _ in range(count)]
    probabilities = compute_sampling_probabilities(
        [dataclasses.replace(healthy, label=Label("a", source, grade=grade)) for source, grade in keys]
    )
    fractions = {key: probabilities[[other == key for other in keys]].sum() for key in counts}
    assert fractions["hospital", 2] / fractions["hospital", 0] == pytest.approx(
        fractions["screening", 2] / fractions["screening", 0]
    )
    assert fractions["screening", 4] < 0.01


def test_augment_example_low_vessel_contrast_lowers_gradable_target(healthy):
    example = dataclasses.replace(healthy, landmarks=None)
    clear = gate_augmentation.fill_surround(example.crop, 320)
    faint = cv2.addWeighted(clear, 0.1, cv2.blur(clear, (61, 61)), 0.9, 0)

    def compute_upper_quartile_target(padded_crop):
        views = [
            gate_augmentation.augment_example(example, padded_crop, 192, np.random.default_rng(seed))
            for seed in range(30)
        ]
        return np.percentile([scores[GATE_SCORES.index("gradable")] for _, scores, _, _ in views], 75)

    assert compute_upper_quartile_target(clear) > 0.95
    assert compute_upper_quartile_target(faint) < 0.5


@pytest.mark.parametrize(
    "add_artefact", [hard_negatives.add_debris, hard_negatives.add_flare, hard_negatives.add_lashes]
)
def test_shipped_model_camera_artefact_is_not_referred(add_artefact, tmp_path):
    screener = Screener()
    for seed in range(6):
        image = cv2.resize(make_image(), (700, 700), interpolation=cv2.INTER_AREA).astype(np.float32)
        add_artefact(image, np.random.default_rng(seed))
        (tmp_path / "photo.jpg").write_bytes(samples.encode_jpeg(convert_to_uint8(image)))
        assert screener.grade(tmp_path / "photo.jpg").refer is False
