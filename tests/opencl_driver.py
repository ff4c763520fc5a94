"""Gives this environment an OpenCL driver that works: `python opencl_driver.py`.

The PoCL on PyPI is refused on processors with AVX-512, which its LLVM fails on. Its entry in the
environment is then pointed at another driver. If none can be had, a record says why, and only
that record lets the tests skip OpenCL.
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ENVIRONMENT = Path(sys.prefix)
RECORD = ENVIRONMENT / "no-opencl-driver"
SYSTEM_VENDORS = Path("/etc/OpenCL/vendors")
INTEL = ["intel-opencl-rt", "intel-cmplr-lib-rt==2026.2.1"]

_UNAVAILABLE = 3
_PROBE = f"""
import sys, onnxjit
from onnxjit.errors import Unavailable
try:
    onnxjit.devices.get("opencl:0")
except Unavailable as error:
    print(error)
    sys.exit({_UNAVAILABLE})
"""


class NoDriver(Exception):
    """One way to get a driver has failed."""


def check(library=None):
    """Opens the first device in a new process, with only that driver if one is given."""
    only = {"OCL_ICD_VENDORS": str(library)} if library else {}
    command = [sys.executable, "-c", _PROBE]
    probe = subprocess.run(command, env=os.environ | only, stdout=subprocess.PIPE, text=True)
    if probe.returncode == _UNAVAILABLE or probe.returncode < 0:
        raise NoDriver(probe.stdout.strip() or "the driver crashed")
    probe.check_returncode()  # any other error is a fault of onnxjit, and stops the set-up


def _run(*command):
    if not shutil.which(command[0]):
        raise NoDriver(f"{command[0]} is not installed")
    if subprocess.run(command).returncode:
        raise NoDriver("it could not be installed")


def from_system():
    libraries = [path.read_text().strip() for path in sorted(SYSTEM_VENDORS.glob("*.icd"))]
    problems = []
    for library in libraries:
        try:
            check(library)
            return library
        except NoDriver as error:
            problems.append(f"{library}: {error}")
    raise NoDriver("; ".join(problems) or f"{SYSTEM_VENDORS} lists none")


def from_conda_forge():
    folder = ENVIRONMENT / "pocl"
    channel = "--override-channels", "--channel", "conda-forge"
    _run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, "pocl-cpu=6.0")
    check(library := (folder / "etc/OpenCL/vendors/pocl.icd").read_text().strip())
    return library


def from_intel():
    """Intel's runtime for processors gets an environment of its own, where nothing finds it."""
    if not _is_x86_linux():
        raise NoDriver("it needs x86-64 Linux")
    folder = ENVIRONMENT / "intel"
    _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin/python", "-m", "pip", "install", "--quiet", *INTEL)
    check(library := folder / "lib/libintelocl.so")
    return library


WAYS = {
    "The system's drivers": from_system,
    "PoCL 6 from conda-forge": from_conda_forge,
    "Intel's runtime from PyPI": from_intel,
}


def _is_x86_linux():
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


def is_expected_to_work():
    """Whether this machine has all that the PoCL on PyPI needs."""
    if not (_is_x86_linux() and shutil.which("ld")):
        return False
    return "avx512f" not in Path("/proc/cpuinfo").read_text().split()


def entry():
    """The file that tells pyopencl's loader of the environment's own driver."""
    return Path(importlib.util.find_spec("pyopencl").origin).with_name(".libs") / "pocl.icd"


def provide():
    RECORD.unlink(missing_ok=True)
    try:
        return check()
    except NoDriver as error:
        problems = [f"The installed driver: {error}"]
    for name, way in WAYS.items():
        try:
            library = way()
        except NoDriver as error:
            problems.append(f"{name}: {error}")
            continue
        entry().unlink(missing_ok=True)
        if way is not from_system:  # the loader lists those anyway
            entry().parent.mkdir(exist_ok=True)
            entry().write_text(f"{library}\n")
        print(f"OpenCL: using {library}")
        return check()
    if is_expected_to_work():
        sys.exit("\n".join(["An OpenCL driver should work on this machine, but:", *problems]))
    RECORD.write_text("\n".join(problems))
    print("No OpenCL driver works here, so its tests will be skipped.", *problems, sep="\n")


if __name__ == "__main__":
    from_intel() if sys.argv[1:] == ["intel"] else provide()
