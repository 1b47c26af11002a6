"""The gate's and the grader's heatmaps are localized."""

import numpy as np
import pytest

from eyepost.imaging import samples
from support.images import add_lesions, make_image


def compute_half_means(result):
    """The mean heat of the field's upper and lower half."""
    return np.array(list(result.heat), int).reshape(2, -1).mean(1)


@pytest.mark.parametrize("half", [0, 1])
def test_grader_heatmap_lesions_in_one_half_activate_that_half(grade_bytes, half):
    photo, rows = make_image().copy(), np.array_split(np.arange(len(make_image())), 2)[half]
    photo[rows] = add_lesions(photo, 150)[rows]
    result = grade_bytes(samples.encode_jpeg(photo))
    assert result.refer
    assert compute_half_means(result)[half] > compute_half_means(result)[1 - half] + 1


@pytest.mark.parametrize("half", [0, 1])
def test_gate_heatmap_shadow_in_one_half_activates_that_half(grade_bytes, half):
    gain = np.interp(np.linspace(0, 1, len(make_image())), (0.5, 0.62), (0.12, 1))[:: 1 - 2 * half]
    result = grade_bytes(samples.encode_jpeg((make_image() * gain[:, None, None]).astype(np.uint8)))
    assert result.status == "retake"
    assert compute_half_means(result)[half] > compute_half_means(result)[1 - half] + 1
