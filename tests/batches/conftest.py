import pytest

from tests.stack.orm import set_up_django

set_up_django()


@pytest.fixture
def add_schedule(api, batches):
    """By default one of a single short line, due each New Year."""
    names = []

    def add(*lines, **fields):
        names.append(api.unique("schedule"))
        file = batches.upload(lines or [batches.line("only")])
        body = {"name": names[-1], "cron": "0 0 1 1 *", "input_file_id": file.id, **fields}
        return api.ok("POST", "/api/schedules", body)

    yield add
    for name in names:
        api.delete(f"/api/schedules/{name}")
