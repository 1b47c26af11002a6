"""The training loop: learning-rate schedule, weight averaging, early stopping, checkpoints and resuming."""

import copy
import logging
import math
import pickle
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

from eyepost import atomic_io
from eyepost.errors import EyepostError
from eyepost_training import curves, distributed
from eyepost_training.acceleration import DEVICE
from eyepost_training.optimizers import build_optimizer
from eyepost_training.recipes import Recipe
from eyepost_training.tasks.protocol import Batch, Task

log = logging.getLogger(__name__)

CHECKPOINT_FILE_NAME = "resume.pt"
_CHECKPOINT_INTERVAL_SECONDS = 120
_VALIDATION_COUNT = 4  # in a run without early stopping
_MAX_GRADIENT_NORM = 5.0


class _LossModule(nn.Module):
    """Holds every trainable parameter, and computes the loss in `forward`.

    `DistributedDataParallel` reduces only the gradients of its own `forward`, while a task calls other methods of the
    network and has parameters of its own.
    """

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network, self.task_state, self._task = network, task.state, task

    def forward(self, batch: Batch) -> Tensor:
        return self._task.compute_loss(self.network, batch)


class TrainingLoop:
    """Trains `network` in place, for the recipe's steps or epochs, or for `minutes` if that is given."""

    def __init__(
        self, network: nn.Module, task: Task, recipe: Recipe, run_directory: Path, seed: int, minutes: float | None
    ) -> None:
        self._task, self._recipe, self._run_directory = task, recipe, run_directory
        self._seed, self._minutes = seed, minutes
        self._steps_per_epoch = math.ceil(len(task) / recipe.batch_size)
        self._total_steps = recipe.steps or recipe.epochs * self._steps_per_epoch
        self._network = network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._loss_module = _LossModule(network, task).to(DEVICE)
        multi_avg_fn = _update_moving_average if recipe.use_lr_schedule else get_ema_multi_avg_fn(decay=0)
        self._averaged_model = AveragedModel(network, multi_avg_fn=multi_avg_fn, use_buffers=True).eval()
        self._optimizer = build_optimizer(self._loss_module, recipe)
        self._stateful_objects = {  # by their key in the checkpoint
            "network": self._network,
            "task": task.state,
            "average": self._averaged_model,
            "optimiser": self._optimizer,
        }
        self._checkpoint_time = time.monotonic()
        self.step, self._progress = 0, 0.0
        self._best: dict[str, Any] | None = None  # for early stopping: a step, its validation loss and its weights
        self._losses: list[float] = []

    def run_training(self) -> nn.Module:
        """Resume from any checkpoint, train to the end, and return the averaged or best network on the CPU.

        Collective: every rank must call this.
        """
        self._restore_checkpoint()
        loss_module = distributed.wrap_data_parallel(self._loss_module)
        scheduler = LambdaLR(self._optimizer, self._compute_lr_factor, last_epoch=self.step - 1)
        is_hidden = True if distributed.get_rank() else None
        with tqdm(
            total=100, initial=int(100 * self._progress), desc=self._recipe.name, unit="%", disable=is_hidden
        ) as progress_bar:
            while self._progress < 1:
                start_time = time.monotonic()
                self._train_step(loss_module)
                self._progress = distributed.run_on_rank_zero(lambda: self._finish_step(start_time))  # noqa: B023
                scheduler.step()
                progress_bar.update(int(100 * self._progress) - progress_bar.n)
        if self._best:
            self._averaged_model.module.load_state_dict(self._best["weights"])
        return self._averaged_model.module.cpu()

    def _restore_checkpoint(self) -> None:
        path = self._run_directory / CHECKPOINT_FILE_NAME
        if not distributed.run_on_rank_zero(path.exists):
            return
        try:
            state = distributed.run_on_rank_zero(lambda: torch.load(path, map_location="cpu", weights_only=True))
            for key, stateful_object in self._stateful_objects.items():
                stateful_object.load_state_dict(state[key])
            self.step, self._progress, self._best = state["step"], state["progress"], state["best"]
        except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise EyepostError(
                f"{path} is not a readable checkpoint of recipe {self._recipe.name!r}. "
                "Remove it, or give another --out."
            ) from error
        log.info("Resuming %s at step %d", self._recipe.name, self.step)

    def _compute_lr_factor(self, step: int) -> float:
        """Linear warm-up by `step`; linear decay to 2% by progress, since a timed run's step count is unknown."""
        if not self._recipe.use_lr_schedule:
            return 1
        warmup = (step + 1) / min(self._recipe.warmup_steps, self._total_steps / 8)
        return min(warmup, 1, 0.02 + (1 - self._progress) / 0.7)

    def _train_step(self, loss_module: nn.Module) -> None:
        is_batch_norm_frozen = self._progress >= self._recipe.freeze_batch_norm_from
        for module in self._network.modules():
            module.training = not (is_batch_norm_frozen and isinstance(module, nn.BatchNorm2d))
        # Each step has its own seeds, so a resumed run reproduces an uninterrupted one.
        torch.manual_seed(self._seed << 32 | self.step * distributed.get_world_size() + distributed.get_rank())
        rng = np.random.default_rng([self._seed, self.step, distributed.get_rank()])
        batch = self._task.sample_batch(math.ceil(self._recipe.batch_size / distributed.get_world_size()), rng)
        loss = loss_module([tensor.to(DEVICE) for tensor in batch])
        self._optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(loss_module.parameters(), _MAX_GRADIENT_NORM, error_if_nonfinite=True)
        self._optimizer.step()
        self._averaged_model.update_parameters(self._network)
        self._losses.append(loss.item())
        self.step += 1

    def _finish_step(self, start_time: float) -> float:
        """Validate and write a checkpoint when either is due. Return the completed fraction of the run."""
        if self._minutes:
            progress = min(1, self._progress + (time.monotonic() - start_time) / (60 * self._minutes))
        else:
            progress = min(1, self.step / self._total_steps)
        patience_steps = self._recipe.patience * self._steps_per_epoch
        is_validation_due = progress == 1 or (
            self.step % self._steps_per_epoch == 0
            if patience_steps
            else int(progress * _VALIDATION_COUNT) > int(self._progress * _VALIDATION_COUNT)
        )
        if not is_validation_due and time.monotonic() - self._checkpoint_time < _CHECKPOINT_INTERVAL_SECONDS:
            return progress
        network = copy.deepcopy(self._averaged_model.module)
        metrics = self._task.validate_network(network) if is_validation_due else {}
        if patience_steps and is_validation_due:
            if self._best is None or metrics["validation loss"] < self._best["loss"]:
                self._best = {"step": self.step, "loss": metrics["validation loss"], "weights": network.state_dict()}
            elif self.step - self._best["step"] >= patience_steps:
                log.info("Stopping early; the best weights are from step %d", self._best["step"])
                progress = 1
        state = {key: stateful_object.state_dict() for key, stateful_object in self._stateful_objects.items()}
        with atomic_io.open_atomic(self._run_directory / CHECKPOINT_FILE_NAME) as file:
            torch.save(state | {"step": self.step, "progress": progress, "best": self._best}, file)
        self._checkpoint_time = time.monotonic()
        line = curves.append_metrics(self._run_directory, self.step, {"loss": float(np.mean(self._losses)), **metrics})
        self._losses.clear()
        if is_validation_due:
            log.info("%s %s", self._recipe.name, line)
            curves.plot_curve(self._run_directory)
        return progress


def _update_moving_average(averaged: Any, current: Any, update_count: Tensor | int) -> None:
    """Apply an exponential moving average whose horizon is about a tenth of `update_count`."""
    decay = int(update_count) / (int(update_count) + 10) if averaged[0].is_floating_point() else 0
    get_ema_multi_avg_fn(decay)(averaged, current, update_count)
