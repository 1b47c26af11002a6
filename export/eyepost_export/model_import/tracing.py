"""Trace PyTorch modules to ONNX."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from eyepost.errors import EyepostError
from eyepost_export.onnx_graph import OPSET


def trace_module(
    network: torch.nn.Module, input_size: int, output_names: Sequence[str] = ("scores",)
) -> onnx.ModelProto:
    """Trace `network`, which takes normalized float32 of shape (1, 3, `input_size`, `input_size`), in eval mode."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The dynamo exporter cannot write opset 17, so the TorchScript exporter's deprecation warnings do not apply.
        warnings.simplefilter("ignore")
        sample = (torch.zeros(1, 3, input_size, input_size),)
        torch.onnx.export(
            network.eval(),
            sample,
            buffer,  # type: ignore[arg-type]
            opset_version=OPSET,
            dynamo=False,
            input_names=["input"],
            output_names=list(output_names),
        )
    return onnx.load_from_string(buffer.getvalue())


def trace_timm(weights_path: Path, architecture: str, input_size: int) -> onnx.ModelProto:
    """Load the safetensors file `weights_path` into the timm model `architecture`, and trace it."""
    if not timm.is_model(architecture):
        raise EyepostError(f"timm has no architecture {architecture!r}.")
    try:
        state = load_file(weights_path)
        classifier_name = timm.models.get_pretrained_cfg(architecture).classifier  # type: ignore[union-attr]
        network = timm.create_model(architecture, num_classes=len(state[f"{classifier_name}.weight"]), exportable=True)
        network.load_state_dict(state)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise EyepostError(
            f"{weights_path} does not hold the weights of a timm {architecture}: {str(error)[:300]}"
        ) from error
    return trace_module(network, input_size)
