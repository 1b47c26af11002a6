import cv2
import numpy as np
import pytest

from eyepost.imaging.field_of_view import crop_to_field, detect_field_of_view
from eyepost.imaging.preprocessing import normalize_illumination
from support.images import make_image


def make_frame(background=0, gain=1.0, cut=0, stretch=1.0):
    """A field of radius 450 at (800, 500), in a frame of 1500 by 1000."""
    frame = np.full((1000, 1500, 3), background, np.float32)
    retina = cv2.resize(make_image()[100:-100, 100:-100], (900, 900)).astype(np.float32).clip(40) * gain
    field_mask = np.hypot(*np.mgrid[-449.5:450, -449.5:450]) < 450
    frame[50:950, 350:1250][field_mask] = retina[field_mask] + (background if background < 128 else 0)
    frame += np.random.default_rng(0).normal(0, 1.2, frame.shape)
    return cv2.resize(frame.clip(0, 255).astype(np.uint8)[cut : 1000 - cut], None, fx=stretch, fy=1)


@pytest.mark.parametrize(
    "frame_options",
    [
        {},
        {"gain": 0.08},
        {"background": 22},
        {"background": 14, "gain": 0.15},
        {"background": 255},
        {"cut": 150},
        {"cut": 170, "gain": 0.1},
        {"stretch": 0.8},
    ],
    ids=str,
)
def test_detect_field_of_view_varied_frames_give_true_ellipse(frame_options):
    field, stretch = detect_field_of_view(make_frame(**frame_options)), frame_options.get("stretch", 1)
    assert (field.x, field.y, field.rx, field.ry) == pytest.approx(
        (800 * stretch, 500 - frame_options.get("cut", 0), 450 * stretch, 450), abs=8
    )


def test_detect_field_of_view_caption_notch_and_shadow_are_outliers():
    photo = make_frame()
    cv2.putText(photo, "SMITH 2027-01-02 OD", (10, 60), cv2.FONT_HERSHEY_SIMPLEX, 1.5, (255, 255, 255), 4)
    cv2.circle(photo, (1130, 190), 30, (40, 80, 200), -1)
    cv2.circle(photo, (380, 600), 220, (0, 0, 0), -1)
    field = detect_field_of_view(photo)
    assert (field.x, field.y, field.rx) == pytest.approx((800, 500, 450), abs=8)
    assert not crop_to_field(photo, field, 640).pixels[:60, :60].any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 4000), (600, 800)])
def test_detect_field_of_view_noise_or_blank_returns_none(shape):
    assert detect_field_of_view(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)) is None
    assert detect_field_of_view(np.zeros((*shape, 3), np.uint8)) is None


def test_normalize_illumination_is_exposure_invariant():
    bright, dim = (
        normalize_illumination(crop_to_field(photo, detect_field_of_view(photo), 640), 640)
        for photo in (make_frame(), make_frame(gain=0.6))
    )
    assert np.median(bright) == pytest.approx(128, abs=1)
    assert cv2.absdiff(bright, dim).mean() < 0.4 * np.abs(bright - 128.0).mean() + 2


@pytest.mark.parametrize("width_fraction", [0.95, 0.9])
def test_detect_field_of_view_cropped_on_four_sides_fits_the_circle(width_fraction):
    half_width = round(450 * width_fraction)
    half_height = half_width * 3 // 4
    field = detect_field_of_view(
        make_frame()[500 - half_height : 500 + half_height, 800 - half_width : 800 + half_width]
    )
    assert (field.x, field.y, field.rx, field.ry) == pytest.approx((half_width, half_height, 450, 450), abs=8)
