"""The recorded answers, which fixtures/README.md describes."""

import json

from tests.paths import CHECKPOINTS, FIXTURES

FAMILIES = sorted(folder.name for folder in CHECKPOINTS.iterdir())
STARTER_CASES = json.loads((FIXTURES / "starter_golden.json").read_text())["cases"]


def golden(family):
    return json.loads((CHECKPOINTS / family / "golden.json").read_text())
