"""Lists as OpenAI pages them: `limit` rows `after` the one with a given id."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from ninja import Schema
from pydantic import Field

from inference.errors import InvalidInput


class PageQuery(Schema):
    after: str | None = Field(None, description="The last id of the page before")
    limit: int = Field(20, ge=1, le=100)


def page(
    rows: QuerySet[Any], query: PageQuery, *, id_field: str, ascending: bool = False
) -> dict[str, Any]:
    """In order of creation. `id_field` is the column that holds the ids that clients see."""
    if query.after is not None:
        try:
            last = rows.model._base_manager.get(**{id_field: query.after})
        except (rows.model.DoesNotExist, ValidationError, ValueError):
            raise InvalidInput("after", f"there is nothing with the id {query.after!r}") from None
        rows = rows.filter(pk__gt=last.pk) if ascending else rows.filter(pk__lt=last.pk)
    found = list(rows.order_by("pk" if ascending else "-pk")[: query.limit + 1])
    data = found[: query.limit]
    return {
        "object": "list",
        "data": data,
        "first_id": getattr(data[0], id_field) if data else None,
        "last_id": getattr(data[-1], id_field) if data else None,
        "has_more": len(found) > query.limit,
    }
