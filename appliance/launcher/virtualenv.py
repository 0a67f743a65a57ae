"""Builds a checkout's `.venv` from the pins in requirements/. Standard library only."""

import contextlib
import fcntl
import hashlib
import importlib
import os
import shutil
import sys
import sysconfig
import venv
from collections.abc import Iterator, Sequence
from pathlib import Path

from appliance.launcher import process
from appliance.launcher.devices import has_nvidia_gpu
from appliance.launcher.errors import LaunchError
from appliance.launcher.install import ROOT

VENV = ROOT / ".venv"
REQUIREMENTS = ROOT / "requirements"
PIP = [sys.executable, "-I", "-m", "pip", "--disable-pip-version-check"]


def enter_venv(*, dev: bool) -> None:
    """Returns only inside a complete `.venv`. From outside, it runs the command again there."""
    if Path(sys.prefix).resolve() != VENV.resolve():
        python = VENV / "bin" / "python"
        with _one_at_a_time():
            # The link dangles once the Python that made the environment has been removed.
            if not (python.exists() and (VENV / "pyvenv.cfg").exists()):
                _check_writable(ROOT)
                print(f"Creating {VENV}", file=sys.stderr)
                venv.create(VENV, clear=True, symlinks=True)
        os.execv(python, [str(python), *sys.argv])

    groups = ["control", "engine"]
    if has_nvidia_gpu():
        groups.append("gpu")
    if dev:
        groups.append("dev")
    with _one_at_a_time():
        if not all(_stamp(group).exists() for group in groups):
            _install(groups)


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    descriptor = os.open(REQUIREMENTS, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another command that is setting up {VENV}", file=sys.stderr)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _site_packages() -> Path:
    return Path(sysconfig.get_path("purelib"))


def _stamp(group: str) -> Path:
    """Exists once the group's present pins are installed for this version of Python."""
    pins = b"".join((REQUIREMENTS / f"{name}.txt").read_bytes() for name in (group, "constraints"))
    return _site_packages() / f".maskfall-{group}-{hashlib.sha256(pins).hexdigest()[:16]}"


def _install(groups: Sequence[str]) -> None:
    _check_writable(VENV)
    print(f"Installing packages into {VENV}. The first time takes minutes.", file=sys.stderr)
    _site_packages().mkdir(parents=True, exist_ok=True)
    for old in _site_packages().glob(".maskfall-*"):
        old.unlink()
    _forget_half_installed_packages()
    _ensure_pip()
    stamps = [_stamp(group) for group in groups]
    files = [f"--requirement={REQUIREMENTS / group}.txt" for group in groups]
    argv = [*PIP, "install", f"--constraint={REQUIREMENTS / 'constraints.txt'}", *files]
    # Standard output is left to the command that follows, which may be piped.
    status, _ = process.run(argv, stdout=sys.stderr, stderr=None)
    if status != 0:
        raise LaunchError(
            "pip could not install the packages; its reason is above. Check the network and the "
            "free disk space, then run this again: it keeps what is already installed. "
            "The pins are for Python 3.11 to 3.13."
        )
    for stamp in stamps:
        stamp.touch()
    importlib.invalidate_caches()


def _forget_half_installed_packages() -> None:
    """pip writes INSTALLER after a package's files, but believes in the package before that."""
    for record in _site_packages().glob("*.dist-info"):
        if not (record / "INSTALLER").exists() or record.name.startswith("~"):
            shutil.rmtree(record)


def _ensure_pip() -> None:
    if any(_site_packages().glob("pip-*.dist-info")):
        return
    # Debian and Ubuntu ship Python without ensurepip, but the system's own pip can stand in.
    system_pip = [os.path.realpath(sys.executable), "-m", "pip", "--python", sys.executable]
    for argv in ([sys.executable, "-I", "-m", "ensurepip"], [*system_pip, "install", "pip"]):
        if process.run(argv)[0] == 0:
            return
    raise LaunchError(
        f"pip could not be put into {VENV}: this Python has no ensurepip. On Debian or Ubuntu run "
        f"`sudo apt-get install python{sysconfig.get_python_version()}-venv`, then run this again."
    )


def _check_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        raise LaunchError(
            f"Packages must be installed under {folder}, but you may not write there. "
            "Run this as the folder's owner, or in a clone of your own."
        )
