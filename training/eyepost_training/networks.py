"""The gate and the grader, on the thin trunk. Both return logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d

from eyepost.output_schema import GATE_SCORES, GRADER_SCORES, LESIONS
from eyepost_training.acceleration import autocast_bf16
from eyepost_training.layers import ConvNorm
from eyepost_training.trunk import WIDTHS, Trunk

Triple = tuple[float, float, float]
LESION_CELL_COUNT = 80  # across a lesion map, for the shipped grader's 640 px at stride 8
_PEAK_RANKS = (0, 1, 3, 9, 27)
_SUPPRESSED_LOGIT = -12.0


class InputNormalization(nn.Module):
    """Maps BGR (N, S, S, 3) in 0..255 to normalized floats (N, 3, S, S). The exporter rebuilds this step in ONNX."""

    def __init__(
        self, mean: Triple = (128, 128, 128), std: Triple = (32, 32, 32), scale: float = 1, rgb: bool = False
    ) -> None:
        super().__init__()
        self.mean, self.std, self.scale, self.rgb = mean, std, scale, rgb

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.flip(3) if self.rgb else pixels).float()
        return ((x / self.scale - x.new_tensor(self.mean)) / x.new_tensor(self.std)).permute(0, 3, 1, 2)


class Gate(nn.Module):
    """Maps BGR (N, S, S, 3) in 0..255 to logits (N, len(GATE_SCORES)) and landmarks (N, 2, 2)."""

    output_names = ("scores", "landmarks")

    def __init__(self) -> None:
        super().__init__()
        self.normalization = InputNormalization()
        self.trunk = Trunk()
        self.context = ConvNorm(WIDTHS[3], 64, 1)
        self.detail = ConvNorm(WIDTHS[2], 64, 1)
        self.head_landmarks = nn.Conv2d(64, 6, 3, padding=1)
        self.head_scores = nn.Sequential(nn.Dropout(0.1), nn.Linear(sum(WIDTHS[1:]), len(GATE_SCORES)))
        self.register_load_state_dict_pre_hook(_migrate_landmark_keys)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_outputs(pixels)[:2]

    def compute_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the score logits, disc and fovea as (x, y) fractions of the crop, and their log-heatmaps.

        The log-heatmaps have shape (N, 2, cells), at stride 16.
        """
        with autocast_bf16(self, pixels):
            fine, middle, coarse = self.trunk(self.normalization(pixels))
        scores = self.head_scores(torch.cat([level.mean((2, 3)) for level in (fine, middle, coarse)], 1))
        landmark_maps = self.head_landmarks(
            torch.relu(self.detail(middle) + interpolate(self.context(coarse), scale_factor=2))
        )
        heatmap_logits = landmark_maps[:, :2].flatten(2)
        # Each cell regresses an offset from its own centre, so a landmark may lie outside the image.
        centres = make_cell_centres(int(landmark_maps.shape[2]), landmark_maps.device)
        positions = centres + 0.1 * landmark_maps[:, 2:].flatten(2).unflatten(1, (2, 2))
        return scores, (heatmap_logits.softmax(2)[:, :, None] * positions).sum(3), heatmap_logits.log_softmax(2)


class Grader(nn.Module):
    """Maps BGR (N, S, S, 3) in 0..255 to logits (N, len(GRADER_SCORES)) and lesion logits (N, len(LESIONS), C, C).

    In a teacher, `trunk` replaces the thin ResNet. It must return three feature maps, and give their `widths`.
    """

    output_names = ("scores", "lesions")

    def __init__(self, trunk: Any = None) -> None:
        super().__init__()
        # A pretrained backbone is given a wider input range: normalized retina has little contrast.
        self.normalization = InputNormalization(std=(24, 24, 24)) if trunk else InputNormalization()
        self.trunk = trunk or Trunk()
        fine_width, middle_width, coarse_width = self.trunk.widths
        self.context = ConvNorm(middle_width, 64, 1)
        self.detail = ConvNorm(fine_width, 64, 1)
        self.head_lesions = nn.Conv2d(64, len(LESIONS), 1)
        self.head_features = nn.Sequential(nn.Dropout(0.25), nn.Linear(2 * coarse_width, len(GRADER_SCORES)))
        self.head_counts = nn.Sequential(
            nn.Linear(len(LESIONS) * (len(_PEAK_RANKS) + 1), 48), nn.Tanh(), nn.Linear(48, len(GRADER_SCORES))
        )
        nn.init.constant_(self.head_lesions.bias, -4)  # type: ignore[arg-type]
        nn.init.zeros_(self.head_features[1].weight)  # type: ignore[arg-type]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_outputs(pixels)[:2]

    def compute_outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the score logits, the lesion logits, and the feature maps at strides 16 and 32."""
        with autocast_bf16(self, pixels):
            fine, middle, coarse = self.trunk(self.normalization(pixels))
        lesions = self.head_lesions(torch.relu(self.detail(fine) + interpolate(self.context(middle), scale_factor=2)))
        cell_logits, features = lesions.flatten(2), coarse.flatten(2)
        # Non-maximum suppression: a lesion counts once, whether it lies inside one cell or across four.
        local_maxima = lesions.masked_fill(lesions < max_pool2d(lesions, 3, 1, 1), _SUPPRESSED_LOGIT)
        peaks = local_maxima.flatten(2).topk(_PEAK_RANKS[-1] + 1).values[:, :, list(_PEAK_RANKS)]
        area = torch.log(1 + cell_logits.sigmoid().square().sum(2))
        pooled = torch.cat([features.mean(2), 0.25 * features.topk(4).values.mean(2)], 1)
        scores = self.head_features(pooled) + self.head_counts(torch.cat([peaks.flatten(1) / 3, area / 2], 1))
        return scores, lesions, middle, coarse


def _migrate_landmark_keys(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Rename the keys `head_places.*`, which stored weights and checkpoints may have, to `head_landmarks.*`."""
    for name in ("weight", "bias"):
        if (stored_key := f"{prefix}head_places.{name}") in state:
            state[f"{prefix}head_landmarks.{name}"] = state.pop(stored_key)


def make_cell_centres(size: int, device: torch.device) -> Tensor:
    """Return the x and y of each cell's centre in a square map, as fractions: shape (2, size * size)."""
    steps = (torch.arange(size, device=device) + 0.5) / size
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)
