"""Imports run one way: web -> appliance -> inference -> kernels."""

import ast
import subprocess
import sys

import pytest

from tests.paths import ROOT

FORBIDDEN = {
    "kernels": {"inference", "appliance", "web", "django", "celery"},
    "inference": {"appliance", "web", "django", "celery"},
    "appliance": {"web"},
    "web": {"torch", "kernels"},
}


def packages_loaded_by(code):
    script = f"{code}\nimport sys; print(*{{name.partition('.')[0] for name in sys.modules}})"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize("package", FORBIDDEN)
def test_no_module_names_a_layer_above_it(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not {a.name.partition(".")[0] for a in node.names} & FORBIDDEN[package], path
            elif isinstance(node, ast.ImportFrom) and node.module:
                assert node.module.partition(".")[0] not in FORBIDDEN[package], path


def test_the_engine_loads_without_the_control_plane():
    assert not packages_loaded_by("import inference.engine") & FORBIDDEN["inference"]


def test_web_and_beat_load_without_torch():
    code = "import web.asgi, web.urls, appliance.tasks, appliance.management.commands.beat"
    assert not packages_loaded_by(code) & FORBIDDEN["web"]


def test_a_web_process_that_has_served_a_job_has_no_torch_in_memory(stack):
    stack.api.run(messages=[{"role": "user", "content": "Hello"}])
    assert "libtorch" in stack.roles["main"].libraries()
    assert "libtorch" not in stack.web.libraries()
