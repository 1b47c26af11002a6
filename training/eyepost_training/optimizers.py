"""Build a recipe's optimizer and its parameter groups."""

from collections import defaultdict
from typing import Any

import torch
from timm.optim.muon import Muon
from torch import nn

from eyepost_training.recipes import Recipe


def build_optimizer(module: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Set each group's `lr` to its peak learning rate. Vectors and position embeddings get no weight decay."""
    parameters_by_setting = defaultdict(list)
    for name, parameter in module.named_parameters():
        learning_rate = recipe.learning_rate * (recipe.backbone_lr_scale if ".backbone." in name else 1)
        weight_decay = recipe.weight_decay if parameter.ndim > 1 and "pos_embed" not in name else 0
        parameters_by_setting[learning_rate, weight_decay, ".head_" in name].append(parameter)
    groups: list[dict[str, Any]] = [
        # Muon orthogonalizes the hidden layers' updates; `use_fallback` leaves the output layers to AdamW.
        {"params": parameters, "lr": learning_rate, "weight_decay": weight_decay, "use_fallback": is_head}
        for (learning_rate, weight_decay, is_head), parameters in parameters_by_setting.items()
    ]
    optimizer_class = Muon if recipe.optimizer == "Muon" else getattr(torch.optim, recipe.optimizer)
    return optimizer_class(groups, betas=recipe.betas)
