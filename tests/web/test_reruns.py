"""Streams whose worker or Redis goes away under them."""

import openai
import pytest

from tests.stack.clients import LONG

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
OPTIONS = LONG | {"max_tokens": 400}


def open_stream(client, **options):
    stream = client.completions.create(
        model="tiny", prompt="Water", stream=True, extra_body=OPTIONS, **options
    )
    return (chunk.choices[0].text for chunk in stream)


@pytest.fixture
def reset_decoding(spare_stack):
    yield
    spare_stack.api.ok("PATCH", "/api/models/tiny", {"decoding": None})
    spare_stack.api.wait_ready("tiny")


def test_a_stream_goes_on_in_pieces_when_redis_comes_back_empty(spare_stack):
    api, worker = spare_stack.api, spare_stack.roles["main"]
    with api.openai() as client:
        rest = open_stream(client)
        first = next(rest)
        worker.freeze()
        spare_stack.redis.kill()
        spare_stack.redis.start()
        worker.thaw()
        pieces = list(rest)
    [job] = api.ok("GET", "/api/jobs", limit=1)["data"]
    assert (first + "".join(pieces), job["attempt"]) == (job["text"], 1)
    assert max(map(len, pieces)) < len(job["text"]) / 2


@pytest.mark.usefixtures("reset_decoding")
def test_after_a_killed_worker_a_stream_goes_on_exactly_or_says_that_it_cannot(spare_stack):
    api, worker = spare_stack.api, spare_stack.roles["main"]
    worker.freeze()  # so that the three jobs start together
    job = api.submit(**OPTIONS, temperature=1, seed=1)
    with api.openai() as client, api.follow(job) as events:
        rest, doomed = open_stream(client, temperature=1, seed=2), open_stream(client, seed=3)
        worker.thaw()
        native = next(event for event in events if event["event"] == "delta")
        first, _ = next(rest), next(doomed)
        worker.kill()
        # The last job alone takes its temperature from the model, so its rerun will differ.
        api.ok("PATCH", "/api/models/tiny", {"decoding": {"temperature": 100}})
        worker.start()
        with pytest.raises(openai.APIError) as error:
            list(doomed)
        streamed = first + "".join(rest)
        *deltas, done = (event for event in events if event["event"] != "status")

    assert error.value.code == "rerun_differs"
    _, sampled = api.ok("GET", "/api/jobs", limit=2)["data"]
    assert (sampled["attempt"], sampled["text"]) == (2, streamed)
    assert (done["attempt"], done["text"]) == (2, "".join(e["text"] for e in (native, *deltas)))
