"""Refusals that are not about one bad value. Those are `inference.errors.InvalidInput`."""


class Refusal(Exception):
    """`code` is for programs, the message for people; `field` names the part at fault."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


class NotFound(Refusal):
    pass


class Conflict(Refusal):
    """The thing exists, but its state does not allow this."""


class Unavailable(Refusal):
    """Nothing is wrong with the request, and it may succeed later."""
