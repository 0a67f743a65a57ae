"""Reading JSON bodies strictly: nothing is coerced, and nothing is silently ignored."""

import json
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest
from ninja.parser import Parser
from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from appliance.storable import MAX_DEPTH, check_storable
from inference.errors import InvalidInput


class StrictParser(Parser):
    def parse_body(self, request: HttpRequest) -> dict[str, Any]:
        try:
            body = json.loads(request.body)
        except RecursionError:
            raise InvalidInput("body", f"is nested more than {MAX_DEPTH} levels deep") from None
        except ValueError as error:
            raise InvalidInput("body", f"is not valid JSON: {error}") from None
        if not isinstance(body, dict):
            raise InvalidInput("body", "must be a JSON object")
        check_storable(body)
        return body


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


def one_error(reason: str) -> WrapValidator:
    """For a union, which would otherwise report each of its branches under a made-up field."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("invalid_value", "{reason}", {"reason": reason}) from None

    return WrapValidator(validate)
