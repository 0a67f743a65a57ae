import asyncio
import gzip
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from web.http.compression import PIECE_BYTES, Inflater

MIB = 2**20
BODY = json.dumps({"model": "tiny", "prompt": "Water", "max_tokens": 2}).encode()


def post(client, content, encoding="gzip", path="/v1/completions"):
    headers = {"Content-Encoding": encoding} if encoding else {}
    return client.post(path, content=content, headers=headers)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("encoding", "content"),
    [
        ("gzip", gzip.compress(BODY)),
        ("GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("deflate", zlib.compress(BODY)),
        ("gzip", gzip.compress(b" " * 3 * MIB + BODY)),
        ("identity", BODY),
    ],
    ids=["gzip", "two streams", "deflate", "large", "identity"],
)
def test_a_compressed_body_is_read(api, encoding, content):
    assert post(api, content, encoding).json()["object"] == "text_completion"


@pytest.mark.parametrize("compress", [True, False], ids=["compressed", "chunked"])
def test_an_upload_that_states_no_true_length_is_stored_whole(api, compress):
    data = b'{"a": 1}\n' * MIB
    form = api.build_request("POST", "/", data={"purpose": "batch"}, files={"file": ("a", data)})
    headers = {"Content-Type": form.headers["Content-Type"]}
    if compress:
        headers["Content-Encoding"] = "gzip"
    content = gzip.compress(form.read()) if compress else iter([form.read()])
    file = api.post("/v1/files", content=content, headers=headers).raise_for_status().json()
    assert api.get(f"/v1/files/{file['id']}/content").content == data
    api.ok("DELETE", f"/v1/files/{file['id']}")


def test_the_limits_apply_to_the_inflated_size(stack, api):
    assert refusal(post(api, gzip.compress(b" " * 9 * MIB + BODY))) == (413, "body_too_large")
    with stack.client(None) as stranger:
        response = post(stranger, gzip.compress(b" " * 2 * MIB), path="/v1/files")
    assert refusal(response) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("encoding", "content", "status", "cause"),
    [
        (None, gzip.compress(BODY), 400, "send 'Content-Encoding: gzip'"),
        ("gzip", BODY, 400, "cannot be inflated"),
        ("gzip", gzip.compress(BODY)[:-4], 400, "ends too early"),
        ("br", BODY, 415, "Use gzip or deflate"),
    ],
    ids=["no header", "not compressed", "cut short", "another encoding"],
)
def test_a_body_that_cannot_be_inflated_is_refused_with_the_cause(
    api, encoding, content, status, cause
):
    response = post(api, content, encoding)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@settings(max_examples=60)
@given(
    sizes=st.lists(
        st.sampled_from([0, 1, PIECE_BYTES, 2 * PIECE_BYTES + 1]), min_size=1, max_size=3
    ),
    step=st.integers(1, 700),
)
def test_however_a_body_is_cut_up_it_inflates_whole_and_in_small_pieces(sizes, step):
    parts = [bytes([number]) * size for number, size in enumerate(sizes)]
    sent = b"".join(map(gzip.compress, parts))
    starts = iter(range(0, len(sent), step))

    async def receive():
        end = next(starts) + step
        return {
            "type": "http.request",
            "body": sent[end - step : end],
            "more_body": end < len(sent),
        }

    async def read():
        inflater, pieces, more = Inflater(receive), [], True
        while more:
            message = await inflater()
            pieces.append(message["body"])
            more = message["more_body"]
        return pieces

    pieces = asyncio.run(read())
    assert b"".join(pieces) == b"".join(parts)
    assert max(map(len, pieces)) <= PIECE_BYTES
