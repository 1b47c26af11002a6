"""Build a site's bundle from a base bundle and the site's graded photos."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from eyepost.array_types import ImageArray
from eyepost.bundle.archive import Bundle, write_bundle
from eyepost.bundle.manifest import get_graph_member_name
from eyepost.errors import EyepostError
from eyepost_calibration.datasets.labels import Label
from eyepost_calibration.drift_baselines import compute_drift_baselines
from eyepost_calibration.evaluation.metrics import Metrics
from eyepost_export.bundling.bundle_builder import RANGES_FILE_NAME, ExportConfig, build_bundle
from eyepost_export.model_import.loader import FloatNetwork, read_float_network
from eyepost_export.quantization.quantizer import CalibrationTable, Quantizer
from eyepost_export.quantization.validation_set import ValidationSet
from eyepost_training.adapt import fitting
from eyepost_training.adapt.last_layer import add_features_output, apply_correction

MIN_PATIENT_COUNT = 20


class Adaptation:
    """The constructor cross-validates the adaptation into `metrics`; `write_site_bundle` then fits it to all photos.

    Raises `EyepostError` if either class has fewer than `MIN_PATIENT_COUNT` patients.
    """

    def __init__(
        self, base: Bundle, labels: Sequence[Label], sensitivity: float, fine_tune: bool, prevalence: float | None
    ) -> None:
        self._prevalence = prevalence
        self._base, self._sensitivity, self._fine_tune = base, sensitivity, fine_tune
        self._labels = [label for label in labels if label.grade is not None and label.split != "test"]
        _check_patient_counts(self._labels, "graded photos outside the test split")
        manifest = base.manifest
        self._validation_set = ValidationSet(self._labels, manifest.networks)
        graphs = {role: base.read_member(get_graph_member_name(role, "cpu")) for role in manifest.networks}
        if fine_tune:
            float_layers = manifest.networks["grader"].float_layers.get("cpu", ())
            graphs["grader"] = (
                self._make_quantizer(add_features_output(read_float_network(self._base, "grader")))
                .build_graph("cpu", float_layers)
                .SerializeToString()
            )
        self._outputs = {role: self._validation_set.run_inference(role, "cpu", graph) for role, graph in graphs.items()}
        is_passed = np.array(
            [
                result.status == "passed"
                for result in self._validation_set.apply_gate(self._outputs, manifest.thresholds)
            ]
        )
        self._site = fitting.SiteDataset(
            self._labels,
            manifest.networks["grader"].scores,
            np.array([list(output.logits.values()) for output in self._outputs["grader"]]),
            np.array([output.features for output in self._outputs["grader"]], float) if fine_tune else None,
        ).select_rows(is_passed)
        _check_patient_counts(self._site.labels, "photos that pass the gate")
        self.metrics: Metrics = {
            "from": base.id,
            "fine_tuned": fine_tune,
            "target_sensitivity": sensitivity,
            "photos": int(is_passed.sum()),
            "rejected": int((~is_passed).sum()),
            "before": fitting.compute_cross_validated_metrics(
                self._site, lambda _: fitting.SiteFit(manifest.thresholds)
            ),
            "after": fitting.compute_cross_validated_metrics(self._site, self._fit_site),
        }

    def write_site_bundle(self, output_path: Path, name: str, version: str) -> Bundle:
        """Write the adapted bundle; raise `EyepostError` if it is worse than the base on held-out patients."""
        before, after = (self.metrics[key] for key in ("before", "after"))
        if reason := fitting.get_regression_reason(before, after, self._sensitivity, self._fine_tune):
            raise EyepostError(f"No bundle was written: on held-out patients {reason}. Keep {self._base.id}.")
        manifest, fit = self._base.manifest, self._fit_site(self._site)
        if fit.correction:
            config = ExportConfig(
                name,
                version,
                output_path,
                output_path.with_suffix(".html"),
                self._base.path,
                lambda *_: fit.thresholds,
                drift_baselines=manifest.drift_baselines,
                metrics={"adapted": self.metrics},
            )
            quantizer = self._make_quantizer(apply_correction(read_float_network(self._base, "grader"), fit.correction))
            return build_bundle([quantizer], self._labels, self._labels, config)
        drift_baselines = compute_drift_baselines(
            self._labels, self._validation_set.get_drift_samples(self._outputs, fit.thresholds)
        )
        manifest = replace(
            manifest,
            name=name,
            version=version,
            thresholds=fit.thresholds,
            drift_baselines=manifest.drift_baselines | drift_baselines,
            metrics={"adapted": self.metrics},
        )
        return write_bundle(output_path, manifest, self._base.read_members())

    def _fit_site(self, site: fitting.SiteDataset) -> fitting.SiteFit:
        return fitting.fit_site(site, self._base.manifest.thresholds, self._sensitivity, self._prevalence)

    def _make_quantizer(self, network: FloatNetwork) -> Quantizer:
        """No convolution changes, so the bundle's activation ranges remain valid."""

        def get_inputs() -> Iterator[ImageArray]:
            return self._validation_set.iterate_inputs("grader")

        return Quantizer(
            network,
            msgspec.json.decode(self._base.read_member(f"grader/{RANGES_FILE_NAME}"), type=CalibrationTable),
            get_inputs,
        )


def _check_patient_counts(labels: Sequence[Label], subset_name: str) -> None:
    referable_patients = {label.patient_key for label in labels if label.referable}
    other_patients = {label.patient_key for label in labels if not label.referable}
    if min(len(referable_patients), len(other_patients)) < MIN_PATIENT_COUNT:
        raise EyepostError(
            f"Cross-validation needs {MIN_PATIENT_COUNT} patients with a referable eye and {MIN_PATIENT_COUNT} "
            f"with an eye that is not; the {subset_name} have {len(referable_patients)} and {len(other_patients)}."
        )
