import pytest

from tests.stack.orm import set_up_django

set_up_django()


@pytest.fixture(scope="package")
def spare_stack(tmp_path_factory):
    """A stack that tests may break or litter, with a short queue and its `redis` at hand."""
    from tests.services import private_redis, scratch_database
    from tests.stack.processes import Stack

    folder = tmp_path_factory.mktemp("spare")
    # The lease is long so that a worker never counts as gone, however slowly it restarts.
    env = {"MASKFALL_MAX_QUEUED_JOBS": 40, "MASKFALL_LEASE_SECONDS": 300}
    with (
        scratch_database() as database_url,
        private_redis() as redis,
        Stack(database_url, redis.url, folder, **env) as stack,
    ):
        stack.redis = redis
        stack.start_worker("main")
        stack.api.add_model("tiny")
        yield stack
