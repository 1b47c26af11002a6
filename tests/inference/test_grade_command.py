import json
import os
import subprocess
import sys

import cv2
import pytest
from msgspec.structs import replace

from eyepost.benchmarks import stages
from eyepost.bundle.archive import Bundle
from support.bundles import make_bundle_variant
from support.cli import run_cli
from support.environment import PHOTOS_DIRECTORY, requires_photos
from support.images import encode_dicom, make_dicom, make_jpeg

FIELDS = [
    "file",
    "status",
    "reasons",
    "gradeability",
    "eye",
    "grade",
    "severity",
    "p_referable",
    "refer",
    "macular_risk",
    "ms",
    "model",
    "backend",
]


@pytest.fixture
def photo_directory(tmp_path):
    (tmp_path / "day" / "more").mkdir(parents=True)
    files = {
        "a.JPG": make_jpeg(),
        "b.jpg": b"",
        "c.jpg": make_jpeg("blurred"),
        "more/IM0001": encode_dicom(make_dicom(kind="sick")),
        "notes.txt": b"x",
        "._a.JPG": b"x",
    }
    for name, content in files.items():
        (tmp_path / "day" / name).write_bytes(content)
    return tmp_path / "day"


def parse_json_lines(completed_process):
    return [json.loads(line) for line in completed_process.stdout.splitlines()]


def test_grade_json_with_bad_file_prints_one_object_per_photo(photo_directory):
    results = parse_json_lines(run_cli("grade", "day", "--json", exit_code=1, cwd=photo_directory.parent))
    assert [(r["file"], r["status"], r["refer"]) for r in results] == [
        ("day/a.JPG", "graded", False),
        ("day/b.jpg", "unreadable", None),
        ("day/c.jpg", "retake", None),
        ("day/more/IM0001", "graded", True),
    ]
    assert all(list(result)[: len(FIELDS)] == FIELDS for result in results)
    healthy = results[0]
    assert (healthy["grade"], healthy["eye"], healthy["backend"]) == (0, "left", "onnxruntime-cpu int8")
    assert healthy["ms"]["total"] == pytest.approx(
        sum(healthy["ms"][stage] for stage in ("decode", "gate", "grade")), abs=0.1
    )


def test_grade_table_shows_advice_and_grade_all_grades_retakes(photo_directory):
    table = run_cli("grade", photo_directory / "c.jpg", photo_directory / "more").stdout
    assert "Refocus" in table
    assert "REFER" in table
    (result,) = parse_json_lines(run_cli("grade", photo_directory / "c.jpg", "--json", "--grade-all"))
    assert result["status"] == "retake"
    assert result["grade"] in range(5)


def test_grade_uncertain_photo_is_shown_and_counted_in_the_summary(photo_directory, tmp_path):
    thresholds = replace(Bundle().manifest.thresholds, referral_threshold=1e-9, confident=0.5)
    bundle = make_bundle_variant(tmp_path / "band.eyepost", thresholds=thresholds)
    completed = run_cli(
        "grade", photo_directory / "a.JPG", photo_directory / "c.jpg", photo_directory / "more", "--bundle", bundle
    )
    assert "UNCERTAIN" in completed.stdout
    assert "one more photo" in completed.stdout
    assert "Graded 2 of 3 photos: 0 clear (0%), 1 uncertain (50%), 1 refer (50%)." in completed.stderr


def test_grade_large_directory_preserves_order(tmp_path):
    for index in range(40):
        (tmp_path / f"{index:02}.jpg").write_bytes(make_jpeg("sick" if index % 3 else "healthy"))
    assert [result["refer"] for result in parse_json_lines(run_cli("grade", tmp_path, "--json"))] == [
        bool(n % 3) for n in range(40)
    ]


def test_grade_overlay_draws_lesions_without_overwriting(photo_directory, tmp_path):
    sick = photo_directory / "more" / "IM0001"
    result, _ = parse_json_lines(run_cli("grade", sick, sick, "--json", "--overlay", tmp_path / "marks"))
    assert {"haemorrhage", "hard_exudate"} <= {mark[0] for mark in result["marks"]}
    assert sorted(path.name for path in (tmp_path / "marks").iterdir()) == ["IM0001.marks-2.jpg", "IM0001.marks.jpg"]
    assert cv2.imread(str(tmp_path / "marks" / "IM0001.marks.jpg")).shape[1] > 1000


def test_grade_undecodable_file_name_is_sanitized(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9\x1b[2J_L.jpg")).write_bytes(make_jpeg())
    assert "caf??[2J_L.jpg" in run_cli("grade", tmp_path).stdout


def test_grade_invalid_arguments_print_error_without_traceback(photo_directory, tmp_path):
    (tmp_path / "none").mkdir()
    assert "no photos" in run_cli("grade", tmp_path / "none", exit_code=1).stderr
    assert (
        "not a bundle" in run_cli("grade", photo_directory, "--bundle", photo_directory / "a.JPG", exit_code=1).stderr
    )
    assert "Missing argument" in run_cli("grade", exit_code=2).stderr


def test_help_and_grade_do_not_import_unused_packages(photo_directory):
    script = f"""
import sys
from eyepost.cli import main
main(["--help"], standalone_mode=False)
assert not {{"numpy", "cv2", "flask"}} & set(sys.modules)
from eyepost import Screener
assert Screener().grade({str(photo_directory / "a.JPG")!r}).grade == 0
assert not {{"torch", "onnx", "scipy", "pydicom"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_bench_one_photo_reports_each_stage(photo_directory):
    report = json.loads(run_cli("bench", photo_directory / "a.JPG", "--repeats=1", "--json").stdout)
    (row,) = report["photos"]
    assert report["medians"]["total"] == row["total"]
    assert " cores, " in report["processor"]
    assert row["megapixels"] == pytest.approx(1411**2 / 1e6)
    stage_times = [row[stage] for stage in ("decode", "gate", "grade")]
    assert min(stage_times) > 0
    assert sum(stage_times) <= row["total"] + 0.02  # `total` is timed from outside; each stage is rounded


def test_measure_photo_known_durations_give_expected_ratios(photo_directory, monkeypatch):
    durations_ms = iter([999] * 4 + [20, 10, 40, 30])  # imread, verdict, plain, strict; the first run is a warm-up
    monkeypatch.setattr(stages, "time_call", lambda function, *arguments: (next(durations_ms), function(*arguments)))
    with stages.StageBenchmark(None, "cpu", 1, open_parts=False) as benchmark:
        row = benchmark.measure_photo(photo_directory / "a.JPG", 1)
    assert (row["total/imread"], row["plain/total"], row["strict/total"]) == (0.5, 4, 3)


@requires_photos
def test_grade_angiogram_or_grey_frame_is_not_fundus():
    assert {
        result["status"] for result in parse_json_lines(run_cli("grade", PHOTOS_DIRECTORY / "not-colour", "--json"))
    } == {"not_fundus"}


def test_bench_daemon_options_report_their_metrics(photo_directory):
    options = "--repeats=1", "--daemon", "--folder=10", "--soak=10", "--stored=400", "--json"
    metrics = json.loads(run_cli("bench", photo_directory / "a.JPG", *options).stdout)["figures"]
    for prefix in ("DICOM, sending", "folder of 10, peak", "resident MB after 10", "search, full", "export of 40"):
        assert next(value for name, value in metrics.items() if name.startswith(prefix)) > 0


def test_bench_backlog_and_export_report_every_load(photo_directory):
    options = "--repeats=1", "--backlog=10", "--export=20", "--json"
    metrics = json.loads(run_cli("bench", photo_directory / "a.JPG", *options).stdout)["figures"]
    for load in ("an export", "a backup", "a bundle install", "a ZIP", "an inbox backlog"):
        assert metrics[f"live photo during {load}, 99th percentile over idle"] > 0
    assert metrics["merge of 20 photos, peak MB"] > 10
