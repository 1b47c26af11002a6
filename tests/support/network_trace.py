"""Record with strace every address that a process and its children contact, including from native code."""

import re

from support.environment import require_program

_DNS_PORT = 53
_RESOLVER_SOCKET = "io.systemd.Resolve"


def get_trace_prefix(trace_path):
    """A command prefix that writes the trace to `trace_path`."""
    options = ["--follow-forks", "--seccomp-bpf", "--trace=connect,sendto,sendmsg,sendmmsg", "--signal=none"]
    return [require_program("strace"), *options, "--output", trace_path]


def find_outside_contacts(trace_path):
    """The traced calls that query a DNS resolver or name an address other than loopback."""
    trace = trace_path.read_text()
    assert "+++ exited with 0 +++" in trace
    return [
        line
        for line in trace.splitlines()
        if f"htons({_DNS_PORT})" in line
        or _RESOLVER_SOCKET in line
        or set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', line)) - {"127.0.0.1", "::1"}
    ]
