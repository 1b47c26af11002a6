"""The worker process, the latency budgets, and systemd's watchdog."""

import os
import signal
import socket
from contextlib import suppress

from eyepost.bundle.archive import DEFAULT_BUNDLE
from eyepost.inference.worker import Worker
from support.images import make_jpeg
from support.polling import wait_until


def test_supervisor_killed_or_hung_worker_is_replaced_and_photo_retried(appliance):
    appliance.settings = "[latency]\nhang_seconds = 3\n"
    appliance.start()
    for index, signal_number in enumerate((signal.SIGKILL, signal.SIGSTOP)):
        pid = appliance.get_status()["worker_pid"]
        os.kill(pid, signal_number)
        photo = appliance.write_and_wait(f"{index}_L.jpg", make_jpeg())
        assert (photo["status"], photo["grade"]) == ("graded", 0)
        assert appliance.get_status()["worker_pid"] != pid
    assert photo["overrun"]
    assert "Slower than its time budget" in appliance.get().text
    assert appliance.get_status()["overruns_today"] >= 1


def test_grading_loop_photo_crashing_worker_twice_is_set_aside(appliance):
    (appliance.root / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def crash(event, details):\n"
        "    if event == 'open' and str(details[0]).endswith('.bin') and sys.argv[0].endswith('worker.py'):\n"
        "        os.abort()\n"
        "sys.addaudithook(crash)\n"
    )
    appliance.env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(appliance.root), os.environ.get("PYTHONPATH")]))}
    appliance.start().upload_photo("1_L.jpg", b"poison")
    (photo,) = appliance.wait_for_results(1)
    assert (photo["status"], photo["reasons"], photo["refer"]) == ("unreadable", ["set_aside"], None)
    assert appliance.read_log().count("the worker died") == 2
    assert "set aside" in appliance.get().text
    assert "set aside" in appliance.get("today").text
    assert appliance.write_and_wait("2_L.jpg", make_jpeg())["status"] == "graded"


def test_screener_on_gate_is_called_before_grader_runs(screener, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(make_jpeg())
    gate_results = []
    final = screener.grade(path, on_gate=gate_results.append)
    assert [
        (gate_result.status, gate_result.gradeability, gate_result.refer, gate_result.ms.grade)
        for gate_result in gate_results
    ] == [("pending", final.gradeability, None, 0)]


def test_daemon_notify_socket_receives_ready_then_watchdog(appliance, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0eyepost-test-{os.getpid()}")
        notify_socket.settimeout(20)
        appliance.env = {"NOTIFY_SOCKET": f"@eyepost-test-{os.getpid()}"}
        appliance.start()
        assert [notify_socket.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]


def test_worker_daemon_killed_exits(running_appliance):
    pid = running_appliance.get_status()["worker_pid"]
    running_appliance.process.kill()
    running_appliance.process.wait()

    def has_exited():
        with suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as status:  # noqa: PTH123
            return ") Z" in status.read()
        return True

    assert wait_until(has_exited)


def test_worker_grade_preempted_returns_none_and_next_request_succeeds(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(make_jpeg())
    with Worker(DEFAULT_BUNDLE, "cpu") as worker:
        assert worker.grade(path, lambda _: None, 60, should_preempt=lambda: True) is None
        assert worker.grade(path, lambda _: None, 60, should_preempt=lambda: False).status == "graded"
        assert worker.grade(path, lambda _: None, 60).status == "graded"
