"""The grader's supervised losses: for its scores, and for its lesion maps."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, max_pool2d

from eyepost_training.tasks.protocol import compute_masked_bce_loss

SCORE_WEIGHTS = (0.7, 1.5, 0.8, 0.8, 0.4, 0.6, 0.6)  # in the order of GRADER_SCORES
_LABEL_SMOOTHING = 0.005
_FALSE_POSITIVES_PER_PHOTO = 4


def compute_score_losses(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return each photo's weighted cross-entropy, with shape (N,). All arguments have shape (N, scores)."""
    smoothed = _LABEL_SMOOTHING + (1 - 2 * _LABEL_SMOOTHING) * targets
    entropy = binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
    return (entropy * weights) @ logits.new_tensor(SCORE_WEIGHTS)


def compute_lesion_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy, Dice for each kind of lesion, and a penalty on the worst false positives. NaN means unknown."""
    is_known, known_targets = ~targets.isnan(), targets.nan_to_num()
    entropy, predicted = compute_masked_bce_loss(logits, targets), logits.sigmoid() * is_known
    dice = 1 - (2 * (predicted * known_targets).sum((0, 2, 3)) + 2) / (
        (predicted.square() + known_targets).sum((0, 2, 3)) + 2
    )
    is_far_from_lesions = max_pool2d(known_targets.amax(1, keepdim=True), 3, 1, 1) == 0
    false_positives = (entropy * is_far_from_lesions).flatten(1).topk(_FALSE_POSITIVES_PER_PHOTO).values.mean()
    mean_entropy = (entropy * (1 + 2 * known_targets)).sum() / is_known.sum().clamp(min=1)
    return 10 * mean_entropy + 1.5 * dice.mean() + 0.2 * false_positives
