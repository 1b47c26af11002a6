"""The file that `eyepost calibrate` writes: the selected photos with their hashes, and each network's ranges."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from eyepost import atomic_io
from eyepost.array_types import ImageArray
from eyepost.errors import EyepostError
from eyepost.imaging.fundus_image import load_fundus_image
from eyepost_calibration.calibration_set import CalibrationSample
from eyepost_export.model_import.loader import FloatNetwork
from eyepost_export.quantization.quantizer import CalibrationTable, Quantizer, calibrate_network, compute_graph_hash


class Calibration(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    photos: list[CalibrationSample]
    networks: dict[str, CalibrationTable] = {}  # by the float graph's hash

    def get_quantizer(self, network: FloatNetwork, method: str | None = None) -> Quantizer:
        """Return a quantizer with `network`'s stored ranges, collecting them from `photos` if there are none.

        `method` applies only to newly collected ranges. Reading a photo whose hash has changed raises `EyepostError`.
        """

        def load_inputs() -> Iterator[ImageArray]:
            for sample in self.photos:
                content = Path(sample.file).read_bytes()
                if hashlib.sha256(content).hexdigest() != sample.sha256:
                    raise EyepostError(f"{sample.file} has changed since it was picked. Run `eyepost calibrate` again.")
                yield load_fundus_image(content, network.spec.input_size).make_network_input(
                    network.spec.preprocessing, network.spec.input_size
                )

        if (key := compute_graph_hash(network)) not in self.networks:
            self.networks[key] = calibrate_network(network, load_inputs, method)
        return Quantizer(network, self.networks[key], load_inputs)

    def write_json(self, path: Path) -> None:
        """Write the calibration atomically to `path`."""
        atomic_io.write_atomic(path, msgspec.json.encode(self))


def read_calibration(path: Path) -> Calibration:
    """Parse the file at `path`; raise `EyepostError` if it is not a calibration file."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Calibration)
    except msgspec.DecodeError as error:
        raise EyepostError(f"{path} is not a file from `eyepost calibrate`: {error}") from error
