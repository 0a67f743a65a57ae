import pytest

from tests.inference.models.folders import ModelFolder


@pytest.fixture
def copy_of(tmp_path):
    """Makes a copy of a tiny checkpoint, to change or damage."""
    return lambda family, name="model": ModelFolder(family, tmp_path / name)
