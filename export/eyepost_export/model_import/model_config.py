"""The model config: a TOML file that declares a trained network's input format and the meaning of its output."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from eyepost.bundle.manifest import Preprocessing
from eyepost.errors import EyepostError

CONFIG_FILE_NAME = "network.toml"  # inside a run directory
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
OutputType = Literal["softmax", "ordinal", "multi-label", "regression", "binary", "named"]


class ModelConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    format: Literal[1] = 1
    file: str | None = None  # ONNX or safetensors; by default, the file with this config's stem
    architecture: str | None = None  # the timm model that safetensors weights belong to
    input_size: Annotated[int, msgspec.Meta(ge=32, le=2048)] = msgspec.field(name="size")
    preprocessing: Preprocessing = msgspec.field(default="plain", name="preparation")
    channels: Literal["rgb", "bgr"] = "rgb"
    layout: Literal["nchw", "nhwc"] = "nchw"
    # The input is (pixel / scale - mean) / std. `mean` and `std` have no defaults: a wrong value would go undetected.
    scale: PositiveFloat = 255.0
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    output: OutputType
    probabilities: bool = False  # the network ends in its own softmax or sigmoid
    grades: tuple[Annotated[int, msgspec.Meta(ge=0, le=4)], ...] | None = None  # the lowest ICDR grade of each class
    gradable_class_index: Literal[0, 1] = msgspec.field(default=1, name="good")  # for a gate
    scores: tuple[str, ...] = ()  # for "named": what each logit means
    provenance: dict[str, Any] = {}


def read_model_config(model_path: Path) -> tuple[ModelConfig, Path]:
    """Return the config and the model file's path.

    `model_path` is a run directory, a config file, or a model file with a config of the same stem beside it.
    """
    config_path = model_path / CONFIG_FILE_NAME if model_path.is_dir() else model_path.with_suffix(".toml")
    if not config_path.is_file():
        raise EyepostError(f"{model_path} needs a model config at {config_path}; docs/engineer.md shows one.")
    try:
        config = msgspec.toml.decode(config_path.read_text("utf-8-sig"), type=ModelConfig)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise EyepostError(f"{config_path}: {error}") from error
    names = (
        [config.file]
        if config.file
        else [model_path.name]
        if model_path != config_path
        else [f"{config_path.stem}.onnx", f"{config_path.stem}.safetensors"]
    )
    for name in names:
        if (config_path.parent / name).is_file():
            return config, config_path.parent / name
    raise EyepostError(f"{config_path}: there is no {' or '.join(names)} beside it.")
