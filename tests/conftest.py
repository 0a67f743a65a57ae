import os
from contextlib import suppress

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
# Tiny models gain nothing from threads, and lose much when other processes want the cores.
torch.set_num_threads(1)

with suppress(ImportError):  # the engine's tests also run where Hypothesis is not installed
    from hypothesis import HealthCheck, settings

    # By default it draws new examples in every run, and fails a test whose examples are slow to
    # make or to run, as on a busy machine.
    settings.register_profile(
        "patient", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("patient")


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with a working compiler, to be given a driver, cards and a torch."""
    from tests.appliance.launcher.machines import Machine

    return Machine(tmp_path / "machine", monkeypatch)


@pytest.fixture(scope="session")
def s3_port():
    from tests.s3 import s3_server

    with s3_server() as port:
        yield port


@pytest.fixture
def s3(s3_port):
    """An empty prefix on a real S3 server, with `url()`, `client` and `names()`."""
    from tests.s3 import S3

    return S3(s3_port)
