"""Decoding options as users write and we store them: `Decoding`, with OpenAI's max_tokens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from inference.config import Decoding
from inference.errors import InvalidInput

_ENGINE_NAMES = {
    "max_tokens" if field.name == "max_new_tokens" else field.name: field.name
    for field in fields(Decoding)
}
OPTIONS = tuple(_ENGINE_NAMES)


@contextmanager
def public_names() -> Iterator[None]:
    """Makes the engine's errors name the option that the user wrote."""
    try:
        yield
    except InvalidInput as error:
        field, reason = (
            text.replace("max_new_tokens", "max_tokens") for text in (error.field, error.reason)
        )
        raise type(error)(field, reason) from None


def to_decoding(options: Mapping[str, Any]) -> Decoding:
    for name in options.keys() - OPTIONS:
        raise InvalidInput(name, f"is not a decoding option; choose from {', '.join(OPTIONS)}")
    with public_names():
        return Decoding(**{_ENGINE_NAMES[name]: value for name, value in options.items()})
