"""Time one photo's stages, interleaved with the baselines, so that all run under the same load."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from msgspec.structs import asdict
from pydicom.pixels.utils import pixel_array

from eyepost.errors import EyepostError
from eyepost.imaging import samples
from eyepost.imaging.decode import DecodedImage, decode_image, read_photo
from eyepost.inference.screener import Screener


def write_sample_files(directory: Path) -> list[Path]:
    """Write the sample photo into `directory` at several sizes and in several formats, and return the paths."""
    photo, files = samples.load_sample_photo("left"), []
    for megapixels, suffix in ((0.3, "jpg"), (3, "jpg"), (12, "jpg"), (24, "jpg"), (12, "png"), (12, "tif")):
        files.append(path := directory / f"sample-{megapixels}MP.{suffix}")
        cv2.imwrite(
            str(path),
            samples.place_in_frame(photo, megapixels),
            [cv2.IMWRITE_JPEG_QUALITY, 92] if suffix == "jpg" else [],
        )
    dataset = samples.make_dicom((directory / "sample-12MP.jpg").read_bytes(), "sample", "left")
    dataset.save_as(directory / "sample-12MP-jpeg.dcm", enforce_file_format=True)
    dataset.decompress()
    dataset.save_as(directory / "sample-12MP-raw.dcm", enforce_file_format=True)
    return [*files, *sorted(directory.glob("*.dcm"))]


class StageBenchmark:
    def __init__(self, bundle: Path | None, backend: str, threads: int | None, open_parts: bool) -> None:
        self._exit_stack = ExitStack()
        self.screener = self._exit_stack.enter_context(Screener(bundle, backend, threads))
        # The plain pipeline: the same code and networks in float32, after OpenCV's full decode. The stricter
        # baseline keeps Eyepost's own decoder, which is quicker at full size too.
        self._baselines = {
            "plain": self._exit_stack.enter_context(
                Screener(bundle, "cpu-float", threads, decoder=_decode_with_opencv)
            ),
            "strict": self._exit_stack.enter_context(
                Screener(bundle, "cpu-float", threads, decoder=lambda content, _: decode_image(content))
            ),
        }
        self._open_parts = entry_points(group="eyepost.bench")["open-parts"].load()() if open_parts else []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._exit_stack.close()

    def measure_photo(self, path: Path, repeat_count: int) -> dict[str, Any]:
        """Return the median milliseconds of each stage and baseline over `repeat_count` runs, and their ratios."""
        height, width = read_photo(path).shape[:2]
        # OpenCV cannot open DICOM, so there the baseline is its own decoder.
        has_opencv_reader = cv2.haveImageReader(str(path))
        decoder: Callable[[str], object] = cv2.imread if has_opencv_reader else pixel_array
        times = defaultdict(list)
        for _ in range(repeat_count + 1):
            times["imread"].append(time_call(decoder, str(path))[0])
            total, result = time_call(self.screener.grade, path, True)
            if result.refer is None:
                raise EyepostError(f"{path} gives no grade to time. {result.message}")
            for stage, ms in (asdict(result.ms) | {"total": total}).items():
                times[stage].append(ms)
            for name, screener in self._baselines.items():
                times[name].append(time_call(screener.grade, path, True)[0])
        ms = {stage: statistics.median(values[1:]) for stage, values in times.items()}  # the first run warms up
        row = {
            "file": path.name,
            "megapixels": height * width / 1e6,
            **{stage: value for stage, value in ms.items() if stage != "strict"},
            "total/imread": ms["total"] / ms["imread"],
            "gate/imread": (ms["decode"] + ms["gate"]) / ms["imread"],
            "total/(imread+nets)": ms["total"] / (ms["imread"] + ms["gate"] + ms["grade"]),
            "plain/total": ms["plain"] / ms["total"],
            "strict/total": ms["strict"] / ms["total"],
        }
        if self._open_parts and has_opencv_reader:  # last, since torch's threads go on spinning after it
            runs = ([time_call(pipeline, path)[0] for _ in range(repeat_count)] for pipeline in self._open_parts)
            row["open"] = min(map(statistics.median, runs))
            row["open/total"] = row["open"] / ms["total"]
        return row


def compute_medians(rows: list[dict[str, Any]]) -> dict[str, float]:
    """Each numeric column's median, over the `rows` that have it."""
    columns = dict.fromkeys(name for row in rows for name in row if name != "file")
    return {name: statistics.median(row[name] for row in rows if name in row) for name in columns}


def _decode_with_opencv(content: bytes, _min_short_side: int) -> DecodedImage:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    return decode_image(content) if pixels is None else DecodedImage(pixels, 1)


def time_call(function: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    """Return the milliseconds that `function(*arguments)` takes, and its value."""
    start_time = time.perf_counter()
    value = function(*arguments)
    return 1000 * (time.perf_counter() - start_time), value
