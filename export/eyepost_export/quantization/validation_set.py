"""The validation photos, preprocessed once into memory-mapped files, and inference on them."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from eyepost.array_types import FloatArray, ImageArray
from eyepost.bundle.manifest import Network, Role, Target
from eyepost.imaging.fundus_image import read_fundus_image
from eyepost.inference.backends.cpu import CpuBackend
from eyepost.inference.batch import parallel_map
from eyepost.rules.drift import DriftSample
from eyepost.rules.photo import GateResult, GradeResult, ImageMetrics, Logits, classify_anatomy, grade_photo
from eyepost.rules.thresholds import Thresholds
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.photo_outputs import PhotoOutputs


@dataclass(frozen=True)
class NetworkOutput:
    """One network's outputs for one photo."""

    logits: Logits
    landmarks: FloatArray | None
    features: FloatArray | None


OutputsByRole = Mapping[Role, Sequence[NetworkOutput]]


class ValidationSet:
    """Decodes every photo of `labels` once, and stores its input for each of `networks`."""

    def __init__(self, labels: Sequence[Label], networks: Mapping[Role, Network]) -> None:
        self.labels, self._networks = labels, networks
        self._inputs = {role: _allocate_memmap(len(labels), network.input_size) for role, network in networks.items()}
        image_metrics = parallel_map(self._preprocess_photo, range(len(labels)))
        self._image_metrics = list(
            tqdm(image_metrics, "Preparing", len(labels), leave=False, unit="photo", disable=None)
        )

    def iterate_inputs(self, role: Role) -> Iterator[ImageArray]:
        """Yield each photo's input for `role`: uint8 of shape (1, S, S, 3)."""
        return (pixels[None] for pixels in self._inputs[role])

    def run_inference(self, role: Role, target: Target, graph: bytes) -> list[NetworkOutput]:
        """Run the serialized ONNX `graph` on every photo, one photo on each core."""

        def run_photo(pixels: ImageArray) -> NetworkOutput:
            tensors = backend.run_network(role, pixels)
            logits = dict(zip(self._networks[role].scores, tensors["scores"].tolist(), strict=True))
            return NetworkOutput(logits, tensors.get("landmarks"), tensors.get("features"))

        with CpuBackend({role: graph}, target, threads=1) as backend:
            outputs = parallel_map(run_photo, self.iterate_inputs(role))
            return list(tqdm(outputs, f"{role} {target}", len(self.labels), leave=False, unit="photo", disable=None))

    def get_gate_logits(self, outputs: OutputsByRole) -> list[Logits]:
        """Return each photo's gate logits; those of a "quality" network override the gate's."""
        quality_outputs = outputs.get("quality", outputs["gate"])
        return [
            {**gate.logits, **quality.logits} for gate, quality in zip(outputs["gate"], quality_outputs, strict=True)
        ]

    def collect_outputs(self, outputs: OutputsByRole) -> list[PhotoOutputs]:
        """Join each photo's label, image metrics and network outputs."""
        anatomies = [classify_anatomy(*output.landmarks) for output in outputs["gate"] if output.landmarks is not None]
        grader_logits = [output.logits for output in outputs["grader"]]
        rows = zip(
            self.labels, self._image_metrics, anatomies, self.get_gate_logits(outputs), grader_logits, strict=True
        )
        return [PhotoOutputs(*row) for row in rows]

    def apply_gate(self, outputs: OutputsByRole, thresholds: Thresholds) -> list[GateResult]:
        """Return the gate's decision for each photo."""
        return [photo.apply_gate(thresholds) for photo in self.collect_outputs(outputs)]

    def apply_grader(self, outputs: OutputsByRole, thresholds: Thresholds) -> list[GradeResult]:
        """Return the grader's decision for each photo, whether or not it passes the gate."""
        return [grade_photo(output.logits, thresholds) for output in outputs["grader"]]

    def get_drift_samples(self, outputs: OutputsByRole, thresholds: Thresholds) -> dict[str, list[DriftSample]]:
        """Return, by source, whether the appliance would have retaken or referred each photo."""
        samples_by_source = defaultdict(list)
        for photo in self.collect_outputs(outputs):
            result = photo.make_result(thresholds)
            is_graded = result.status == "graded"
            samples_by_source[photo.label.source].append(
                DriftSample(None, not is_graded, result.refer if is_graded else None)
            )
        return samples_by_source

    def _preprocess_photo(self, index: int) -> ImageMetrics:
        largest_input = max(network.input_size for network in self._networks.values())
        fundus_image = read_fundus_image(self.labels[index].path, largest_input)
        for role, network in self._networks.items():
            self._inputs[role][index] = fundus_image.make_network_input(network.preprocessing, network.input_size)[0]
        return fundus_image.image_metrics


def _allocate_memmap(count: int, input_size: int) -> ImageArray:
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.uint8, "w+", shape=(count, input_size, input_size, 3))
