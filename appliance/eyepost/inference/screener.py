"""The inference pipeline for one photo: decode, crop, gate and grade."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from eyepost import limits
from eyepost.array_types import FloatArray, ImageArray
from eyepost.bundle.archive import Bundle
from eyepost.bundle.manifest import Role
from eyepost.errors import UnreadableError
from eyepost.i18n.messages import REASONS
from eyepost.imaging import formats
from eyepost.imaging.decode import decode_image
from eyepost.imaging.fundus_image import Decoder, FundusImage, load_fundus_image
from eyepost.imaging.heatmap import add_lesion_activations, encode_heatmap
from eyepost.imaging.lesion_annotations import detect_lesions
from eyepost.inference.backends.cpu import get_core_count
from eyepost.inference.backends.factory import open_backend
from eyepost.metadata.filename_parser import make_printable, parse_filename
from eyepost.metadata.reader import read_laterality_metadata
from eyepost.output_schema import QUALITY_DEFECTS
from eyepost.result import Result, Timings
from eyepost.rules.photo import (
    GateResult,
    GradeResult,
    ImageMetrics,
    classify_anatomy,
    compute_referable_logit,
    gate_photo,
    grade_photo,
    is_grade_accepted,
)


class Screener:
    """Loads a bundle once, then grades photos. `grade` may be called from several threads."""

    def __init__(
        self,
        bundle: Path | str | None = None,
        backend: str = "auto",
        threads: int | None = None,
        engine_directory: Path | None = None,
        decoder: Decoder = decode_image,
    ) -> None:
        self._decoder = decoder
        self.bundle = Bundle(bundle)
        self.backend = open_backend(self.bundle, backend, threads, engine_directory)
        self._manifest = self.bundle.manifest
        thread_count = threads or get_core_count()
        self._executor = ThreadPoolExecutor(thread_count - 1, "preprocessing") if thread_count > 1 else None
        _raise_malloc_thresholds()

    def grade(
        self, path: Path | str, grade_all: bool = False, on_gate: Callable[[Result], None] | None = None
    ) -> Result:
        """Grade the photo at `path`. A file that cannot be read gives an "unreadable" result, not an exception.

        `grade_all` also grades photos that should be retaken. If the photo passes the gate, `on_gate` is called with
        the partial result before the grader runs.
        """
        start_time = time.perf_counter()
        name = make_printable(str(path))
        result = Result(
            file=name,
            status="pending",
            model=self.bundle.id,
            backend=self.backend.name,
            backend_note=self.backend.fallback_reason,
        )
        try:
            content = formats.read_file(Path(path))
            fundus_image = load_fundus_image(
                content, max(network.input_size for network in self._manifest.networks.values()), self._decoder
            )
            eye = read_laterality_metadata(name, content).eye
        except UnreadableError as error:
            timings = _compute_timings(start_time, time.perf_counter())
            eye = parse_filename(name).eye
            return replace(
                result, status="unreadable", reasons=(error.reason,), message=str(error), eye=eye, ms=timings
            )
        decode_end_time = time.perf_counter()
        gate_input = self._make_input("gate", fundus_image)
        get_image_metrics = self._submit_task(lambda: fundus_image.image_metrics)
        get_grader_input = self._submit_task(partial(self._make_input, "grader", fundus_image))
        gate_result, result, result_with_anatomy = self._run_gate(
            fundus_image, gate_input, get_image_metrics, replace(result, eye=eye)
        )
        gate_end_time = time.perf_counter()
        timings = _compute_timings(start_time, decode_end_time, gate_end_time)
        if gate_result.status == "passed" and on_gate:
            on_gate(replace(result_with_anatomy, ms=timings))
        if (
            gate_result.status != "passed"
            and not gate_result.is_borderline
            and not (grade_all and gate_result.status == "retake")
        ):
            return replace(result, ms=timings)
        grade_result, result_fields, heatmap = self._run_grader(fundus_image, get_grader_input())
        if is_grade_accepted(gate_result, grade_result, self._manifest.thresholds):
            result = replace(
                result_with_anatomy, status="graded", reasons=(), message=None, heat=heatmap, **result_fields
            )
        elif grade_all:
            result = replace(result, **result_fields)
        return replace(result, ms=_compute_timings(start_time, decode_end_time, gate_end_time, time.perf_counter()))

    def close(self) -> None:
        """Join the preprocessing threads, and release the backend."""
        if self._executor:
            self._executor.shutdown()
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _submit_task[Value](self, function: Callable[[], Value]) -> Callable[[], Value]:
        """Start `function` on another core, and return a getter for its result. With one thread, the getter runs it."""
        return self._executor.submit(function).result if self._executor else function

    def _make_input(self, role: Role, fundus_image: FundusImage) -> ImageArray:
        network = self._manifest.networks[role]
        return fundus_image.make_network_input(network.preprocessing, network.input_size)

    def _run_network(self, role: Role, pixels: ImageArray) -> tuple[dict[str, float], dict[str, FloatArray]]:
        outputs = self.backend.run_network(role, pixels)
        return dict(zip(self._manifest.networks[role].scores, outputs["scores"].tolist(), strict=True)), outputs

    def _run_gate(
        self,
        fundus_image: FundusImage,
        pixels: ImageArray,
        get_image_metrics: Callable[[], ImageMetrics],
        result: Result,
    ) -> tuple[GateResult, Result, Result]:
        """Return the gate's decision, the result for an ungraded photo, and the partial result for a graded one."""
        logits, outputs = self._run_network("gate", pixels)
        disc, fovea = outputs["landmarks"].tolist()
        if "quality" in self._manifest.networks:
            quality_logits, outputs = self._run_network("quality", self._make_input("quality", fundus_image))
            logits |= quality_logits
        anatomy = classify_anatomy(disc, fovea)
        image_metrics = get_image_metrics()
        gate_result = gate_photo(image_metrics, logits, anatomy, self._manifest.thresholds)
        has_quality_defect = gate_result.status == "retake" and gate_result.reasons[0] in QUALITY_DEFECTS
        result = replace(
            result,
            status=result.status if gate_result.status == "passed" else gate_result.status,
            reasons=gate_result.reasons,
            gradeability=round(gate_result.gradeability, 4),
            message=" ".join(REASONS[gate_result.reasons[0]]) if gate_result.reasons else None,
            field=(*fundus_image.convert_to_photo_coordinates(0, 0), *fundus_image.convert_to_photo_coordinates(1, 1))
            if image_metrics.has_round_field
            else None,
            aspect=round(fundus_image.photo.shape[1] / fundus_image.photo.shape[0], 4),
            appearance=image_metrics.appearance if gate_result.status != "not_fundus" else None,
            heat=encode_heatmap(-outputs["heat"][0], -logits["gradable"], 0)
            if has_quality_defect and "heat" in outputs
            else None,
        )
        result_with_anatomy = replace(
            result,
            eye=result.eye or anatomy.eye,
            anatomy_eye=anatomy.eye,
            centred_on=anatomy.centred_on,
            macula_in_view=anatomy.macula_in_view,
            disc=fundus_image.convert_to_photo_coordinates(*disc),
            fovea=fundus_image.convert_to_photo_coordinates(*fovea),
        )
        # In a poor photo the landmarks are unreliable.
        return (
            gate_result,
            result_with_anatomy if gate_result.reasons == ("off_centre",) else result,
            result_with_anatomy,
        )

    def _run_grader(
        self, fundus_image: FundusImage, pixels: ImageArray
    ) -> tuple[GradeResult, dict[str, Any], str | None]:
        """Return the grader's decision, its fields of `Result`, and the encoded heatmap."""
        logits, outputs = self._run_network("grader", pixels)
        thresholds = self._manifest.thresholds
        grade_result = grade_photo(logits, thresholds)
        result_fields = {
            name: round(value, 4) if isinstance(value, float) else value for name, value in vars(grade_result).items()
        }
        if "lesions" in outputs and (grade_result.refer or grade_result.grade != 0):  # annotations explain a finding
            result_fields["marks"] = detect_lesions(outputs["lesions"], thresholds.lesion, fundus_image)
        if "heat" not in outputs:
            return grade_result, result_fields, None
        activation_map = (
            add_lesion_activations(outputs["heat"][0], outputs["lesions"])
            if "lesions" in outputs
            else outputs["heat"][0]
        )
        return grade_result, result_fields, encode_heatmap(activation_map, compute_referable_logit(logits, thresholds))


def _raise_malloc_thresholds() -> None:
    """Let glibc reuse one photo's buffers for the next, instead of unmapping them and page-faulting again.

    Freeing an mmapped block raises M_MMAP_THRESHOLD to its size, and M_TRIM_THRESHOLD to twice that: see mallopt(3).
    """
    np.empty(16 * limits.MIB, np.uint8)


def _compute_timings(start_time: float, *end_times: float) -> Timings:
    stage_durations = [
        round(1000 * (end - start), 2) for start, end in zip((start_time, *end_times), end_times, strict=False)
    ]
    return Timings(*stage_durations, total=round(1000 * (end_times[-1] - start_time), 2))  # type: ignore[misc]
