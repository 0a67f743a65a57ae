"""Requests that Schemathesis makes from the OpenAPI schemas, valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.stack.clients import TINY

CHECKS = [not_a_server_error, response_schema_conformance]
EXAMPLES = 5  # for each operation, both valid and not

# Nothing that is made up may send the appliance to a folder or a host.
PLACES = {
    "source": str(TINY),
    "adapter": None,
    "revision": None,
    "storage_url": None,
    "events_endpoint": None,
    "webhook_url": None,
    "input_folder": None,
    "output_folder": None,
    "host": "localhost",
    "workers": ["nobody"],
}
# Names that exist, so that a request gets past looking them up.
NAMES = {"model": "tiny", "policy": "tiny"}


def tame(case):
    if isinstance(case.body, dict):
        case.body = case.body | {k: v for k, v in (PLACES | NAMES).items() if k in case.body}
        if "source" in case.body:
            case.body["workers"] = PLACES["workers"]
        if case.path.endswith(("/jobs", "/completions")):
            case.body["max_tokens"] = case.body.get("max_tokens") or 4
            # A size that would be accepted is kept small.
            for name in ("max_tokens", "max_completion_tokens", "n"):
                if type(size := case.body.get(name)) is int and 4 < size < 10_000:
                    case.body[name] = 4


def is_harmful(case):
    """Whether it would change the key, the model or the worker that the run depends on."""
    target = set(map(str, (case.path_parameters or {}).values()))
    vital = {"1"} if "/keys/" in case.path else {"tiny", "main", "starter", "admin"}
    return case.method != "GET" and target & vital


@pytest.mark.parametrize("root", ["api", "v1"])
def test_no_request_gets_a_server_error_or_an_answer_outside_the_schema(spare_stack, root):
    api = spare_stack.api
    api.run()
    schema = schemathesis.openapi.from_dict(api.ok("GET", f"/{root}/openapi.json"))
    headers = {"Authorization": api.headers["Authorization"]}
    statuses, failures = set(), {}

    def exercise(cases):
        @settings(
            max_examples=EXAMPLES,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(cases)
        def run(case):
            if not is_harmful(case):
                tame(case)
                response = case.call(spare_stack.url, headers=headers, proxies={"http": None})
                statuses.add(response.status_code)
                try:
                    case.validate_response(response, CHECKS)
                except FailureGroup as failure:
                    failures[case.operation.label] = failure.message

        run()

    for operation in (result.ok() for result in schema.get_all_operations()):
        exercise(operation.as_strategy())
        if operation.body or operation.query:
            exercise(operation.as_strategy(GenerationMode.NEGATIVE))
    assert not failures, "\n".join(failures.values())
    assert {200, 400, 404} <= statuses
