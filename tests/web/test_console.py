import html
import re

import pytest
from django.contrib.auth.models import Permission, User

from appliance.models import CachePolicy, Job, ModelConfig, Worker
from tests.stack.clients import LONG, TINY

MARKUP = "<script>alert(1)</script>"


def element(page, name):
    return html.unescape(re.search(f'id="{name}">(.*?)</p>', page.text, re.DOTALL)[1])


@pytest.fixture(scope="module")
def reader(stack):
    """A member of staff who may only look."""
    user = User.objects.create_user("reader", password="only-looking", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    with stack.console("reader", "only-looking") as client:
        yield client


def test_the_console_asks_for_a_login(stack):
    with stack.client(None) as client:
        for path in ("/", "/appliance/job/add/", "/appliance/job/1/perf_dump/"):
            assert client.get(path).headers["Location"].startswith("/login/")


def test_every_page_opens_with_its_assets(api, console):
    rows = (Job.objects.get(pk=api.run()["id"]), Worker.objects.get(name="main"))
    rows += (ModelConfig.objects.get(name="tiny"), CachePolicy.objects.get(name="tiny"))
    paths = [
        "/",
        "/auth/user/",
        "/auth/group/",
        "/appliance/apikey/",
        "/appliance/apikey/1/change/",
    ]
    paths += ["/appliance/job/?q=12", "/appliance/job/?q=words", "/appliance/job/?status=failed"]
    for row in rows:
        base = f"/appliance/{row._meta.model_name}/"
        paths += [base, f"{base}{row.pk}/change/"]
    assets = set()
    for path in paths:
        page = console.get(path).raise_for_status()
        assets.update(re.findall(r'<(?:script|link)[^>]* (?:src|href)="([^"]+)"', page.text))
    assert assets
    for asset in assets:
        assert asset.startswith("/")
        console.get(asset).raise_for_status()


def test_a_job_is_submitted_and_its_answer_read_as_text(api, console):
    page = console.send_form("/appliance/job/add/", model="tiny", prompt=MARKUP, max_tokens=12)
    job = api.wait({"id": int(page.url.path.split("/")[3])})
    assert (
        job["text"]
        == api.run(messages=[{"role": "user", "content": MARKUP}], **job["options"])["text"]
    )
    page = console.get(page.url)
    assert element(page, "answer") == job["text"]
    assert MARKUP not in page.text
    assert html.escape(MARKUP) in page.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": 5000}, "context holds 4096"),
        ({"options": '{"colour": 1}'}, "colour: is not a decoding option"),
        ({"options": '{"top_p": NaN}'}, "top_p: must be a finite number"),
        ({"options": "[1]"}, "Must be a JSON object"),
    ],
)
def test_a_bad_job_comes_back_with_the_reason_and_the_prompt(console, fields, message):
    page = console.send_form("/appliance/job/add/", model="tiny", prompt="my words", **fields)
    assert message in page.text
    assert "my words" in page.text


def test_a_job_is_cancelled_from_its_page_but_not_by_a_reader(api, console, reader, add_model):
    job = api.submit(add_model(workers=["absent"], wait=False), **LONG)
    path = f"/appliance/job/{job['id']}/change/"
    assert reader.send_form(path).status_code == 403
    assert reader.get("/appliance/job/add/").status_code == 403
    console.send_form(path)
    assert api.job(job)["status"] == "cancelled"


def test_several_jobs_are_cancelled_from_the_list(api, console):
    submitted = [api.submit(**LONG) for _ in range(2)]
    ids = [job["id"] for job in submitted]
    console.send_form("/appliance/job/", action="cancel", _selected_action=ids)
    assert [api.job(job)["status"] for job in submitted] == ["cancelled"] * 2


def test_a_model_added_edited_disabled_and_deleted_here_is_followed_by_the_worker(api, console):
    name = api.unique("model")
    policy = CachePolicy.objects.get(name="tiny").pk
    console.send_form(
        "/appliance/modelconfig/add/", name=name, source=TINY, policy=policy, workers="main"
    )
    api.wait_ready(name)
    path = f"/appliance/modelconfig/{ModelConfig.objects.get(name=name).pk}/"

    console.send_form(f"{path}change/", decoding='{"max_tokens": 3}')
    job = api.run(name, max_tokens=None)
    assert job["usage"]["completion_tokens"] == 3
    assert (
        "threshold: must be"
        in console.send_form(f"{path}change/", decoding='{"threshold": 9}').text
    )

    console.send_form(f"{path}change/", enabled=None)
    api.wait_unloaded(name)
    assert api.post("/api/jobs", json={"model": name, "prompt": "a"}).status_code == 404

    console.send_form(f"{path}delete/")
    assert api.get(f"/api/models/{name}").status_code == 404
    assert api.job(job) == job


def test_a_policy_is_edited_and_a_tier_flushed_here(api, console, add_model):
    name = add_model()
    policy = CachePolicy.objects.get(name=name)
    path = f"/appliance/cachepolicy/{policy.pk}/"
    api.run(name, prompt=[7] * 70)
    console.send_form(f"{path}change/", eviction_policy="lfu")
    receipt = api.run(name, prompt=[7] * 70)["receipt"]
    assert (receipt["policy_version"], receipt["cached_tokens"]["device"]) == (2, 64)
    assert policy.revisions.first().author == "user admin"

    console.send_form(f"{path}flush/", tier="device")
    assert api.run(name, prompt=[7] * 70)["usage"]["cached_tokens"] == 0


def test_a_storage_secret_is_never_shown_and_survives_an_edit(
    stack, api, console, reader, tmp_path
):
    name, url = api.unique("policy"), f"unix://:hunter2@{tmp_path}/absent.sock"
    made = api.ok("POST", "/api/policies", {"name": name, "storage_url": url})
    assert made["storage_url"] == url.replace("hunter2", "***")
    path = f"/appliance/cachepolicy/{CachePolicy.objects.get(name=name).pk}/"

    console.send_form(f"{path}change/", eviction_policy="mru")
    api.ok("PATCH", f"/api/policies/{name}", {"storage_url": made["storage_url"]})
    policy = CachePolicy.objects.get(name=name)
    assert (policy.eviction_policy, policy.storage_url) == ("mru", url)
    moved = api.patch(f"/api/policies/{name}", json={"storage_url": made["storage_url"] + "2"})
    assert "write its secret" in moved.json()["error"]["message"]

    pages = ("/appliance/cachepolicy/", f"{path}change/", f"{path}history/")
    shown = [client.get(page).raise_for_status() for client in (console, reader) for page in pages]
    for response in (*shown, api.get("/api/policies"), api.get("/metrics")):
        assert "hunter2" not in response.text
    assert "hunter2" not in stack.web.log.read_text()


def test_a_key_made_here_is_shown_once_and_works_until_it_is_revoked(stack, api, console):
    secret = element(console.send_form("/appliance/apikey/add/", name="partner"), "secret")
    key = api.ok("GET", "/api/keys")["data"][0]
    assert secret not in console.get(f"/appliance/apikey/{key['id']}/change/").text
    with stack.client(secret) as client:
        assert client.run()["text"]
        console.send_form("/appliance/apikey/", action="revoke", _selected_action=key["id"])
        assert client.get("/api/jobs").status_code == 401
