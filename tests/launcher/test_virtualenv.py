"""Builds real environments with pip, offline, in a checkout whose pins name one tiny package."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.launcher.harness import manage
from tests.paths import ROOT

SYSTEM_PYTHON = Path(sys.executable).resolve()


def write_wheel(folder, version):
    """A stand-in for pytest, so that `manage.py test` shows which version it was given."""
    info = f"pytest-{version}.dist-info"
    files = {
        "pytest.py": f"import sys; print('version {version}', *sys.argv[1:])",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: pytest\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"pytest-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    root = tmp_path_factory.mktemp("a checkout")
    shutil.copy(ROOT / "manage.py", root)
    shutil.copytree(ROOT / "appliance/launcher", root / "appliance/launcher")
    (root / "appliance/__init__.py").touch()
    (root / "requirements").mkdir()
    for pins in (ROOT / "requirements").iterdir():
        (root / "requirements" / pins.name).touch()
    for version in (1, 2):
        write_wheel(root, version)
    # What an upgrade of the system's Python leaves behind.
    (root / ".venv/bin").mkdir(parents=True)
    (root / ".venv/bin/python").symlink_to(root / "gone")
    return root


def run_tests(checkout, version):
    (checkout / "requirements/dev.txt").write_text(f"pytest=={version}\n")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": checkout.as_uri()}
    return manage("test", "-k", "word", root=checkout, python=SYSTEM_PYTHON, **offline)


def test_the_environment_is_built_once_and_then_follows_the_pins(checkout):
    first, second, upgraded = (run_tests(checkout, version) for version in (1, 1, 2))
    assert (first.stdout, "Installing" in first.stderr) == ("version 1 -k word\n", True)
    assert (second.stdout, second.stderr) == ("version 1 -k word\n", "")
    assert upgraded.stdout == "version 2 -k word\n"


def test_a_failed_or_interrupted_install_is_mended_by_the_next_run(checkout):
    assert run_tests(checkout, 2).returncode == 0
    failed = run_tests(checkout, 3)
    assert failed.returncode == 1
    assert "run this again" in failed.stderr

    # As if pip had been killed between a package's metadata and its files.
    [packages] = checkout.glob(".venv/lib/*/site-packages")
    (packages / "pytest.py").unlink()
    (packages / "pytest-2.dist-info/INSTALLER").unlink()
    assert run_tests(checkout, 2).stdout == "version 2 -k word\n"
