"""DCMTK's programs: a DICOM implementation that is independent of pydicom and pynetdicom."""

import subprocess
from pathlib import Path

from support.environment import require_program


def run_dcmtk(program, *arguments):
    """pynetdicom installs its own `storescu`, so `program` is taken from the directory of DCMTK's `dcmconv`."""
    path = Path(require_program("dcmconv")).with_name(program)
    return subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, timeout=60)
