"""Network and mount namespaces of a test's own, with no route out, and a daemon that runs in them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from support.environment import require_program, skip_or_fail

_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_HTTP_GET = """
import ssl, sys, urllib.request
print(urllib.request.urlopen(sys.argv[1], timeout=30, context=ssl._create_unverified_context()).read().decode())
"""


class Namespace:
    def __init__(self, holder_pid, directory):
        self.directory, self.home = directory, directory / "home"
        self.home.mkdir()
        self._nsenter = ["nsenter", f"--target={holder_pid}", "--user", "--net", "--mount", "--preserve-credentials"]
        # Nothing else is inherited: ORT_DISABLE_TELEMETRY, CI or a proxy could hide what Eyepost does by default.
        inherited = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "PYTHON", "OPENB"))}
        self._environment = inherited | {"HOME": str(self.home)}

    def spawn(self, *command, **options):
        return subprocess.Popen([*self._nsenter, *map(str, command)], env=self._environment, text=True, **options)

    def run(self, *command, exit_code=0):
        with self.spawn(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == exit_code, stderr + stdout
        return stdout

    def override_file(self, path, content):
        """Bind-mount a file with `content` over `path`, in this namespace only."""
        (replacement := self.directory / path.replace("/", "-")).write_text(content)
        self.run("mount", "--bind", replacement, path)

    @contextmanager
    def run_daemon(self, settings="", command_prefix=()):
        """Run `eyepost serve` with the TOML text `settings`, on the data directory `directory / "data"`."""
        (config_path := self.directory / "site.toml").write_text(settings)
        command = [sys.executable, "-m", "eyepost", "serve", "--data", self.directory / "data", "--config", config_path]
        with (log_path := self.directory / "log").open("w") as log:
            process = self.spawn(*command_prefix, *command, stdout=subprocess.PIPE, stderr=log, start_new_session=True)
        with process:
            try:
                first_line = process.stdout.readline()
                assert first_line.startswith("Eyepost is at"), log_path.read_text()
                yield DaemonClient(self, first_line.split()[-1])
            finally:
                os.killpg(process.pid, signal.SIGTERM)
        assert "Traceback" not in log_path.read_text()
        assert process.returncode == 0, log_path.read_text()


class DaemonClient:
    def __init__(self, namespace, url):
        self._namespace, self._url = namespace, url

    def get_text(self, path=""):
        return self._namespace.run(sys.executable, "-c", _HTTP_GET, self._url + path)

    def get_alerts(self):
        return json.loads(self.get_text("api/status"))["alerts"]

    def get_photo_statuses(self):
        return [photo["status"] for photo in json.loads(self.get_text("api/photos"))]


@contextmanager
def open_namespace(directory):
    """Only the loopback interface exists in it, and DNS queries go to a closed port on that interface."""
    require_program("ip")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        skip_or_fail("support for unprivileged user namespaces")
    with ExitStack() as stack:
        holder_command = [*_UNSHARE, "sh", "-c", "ip link set lo up && echo ready && cat"]
        holder = stack.enter_context(subprocess.Popen(holder_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline() == b"ready\n"
        namespace = Namespace(holder.pid, directory)
        namespace.override_file("/etc/resolv.conf", "nameserver 127.0.0.1\n")
        yield namespace
