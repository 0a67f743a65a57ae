"""What the models share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator

from inference.errors import InvalidInput

plain_name = RegexValidator(
    r"\A[A-Za-z0-9][A-Za-z0-9._:-]*\Z",
    "Use letters, digits and . _ : - only, starting with a letter or a digit.",
)


def choices(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(name, name) for name in names]


@contextmanager
def field_errors(**renamed: str) -> Iterator[None]:
    """Reports the engine's own checks as errors of a model's fields."""
    try:
        yield
    except InvalidInput as error:
        raise ValidationError({renamed.get(error.field, error.field): error.reason}) from None
