"""This machine's ceilings, against which speeds are stated."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from lumabri import kernels


def processor() -> str:
    fields = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return f"{fields.get('model name', 'unnamed')} (family {fields.get('cpu family', 'unknown')})"


class Ceilings(NamedTuple):
    bytes_s: float  # the best of several ways to read a gigabyte of huge pages
    macs_s: float  # int8 multiply-adds, with the kernels' instructions and nothing else to do


def ceilings(threads: int) -> Ceilings:
    """As they are now. A shared host changes them from one minute to the next."""
    source, headers = Path(__file__).with_name("ceilings.c"), Path(kernels.__file__).parent / "c"
    flags = ["-O3", "-march=native", "-pthread", f"-DISA_{kernels.describe().isa}", f"-I{headers}"]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "ceilings"
        subprocess.run(["cc", *flags, source, "-lm", "-o", program], check=True)
        return Ceilings(*map(float, subprocess.check_output([program, str(threads)]).split()))
