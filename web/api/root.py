"""The REST API under /api/."""

from typing import Any

from ninja import NinjaAPI, Swagger
from ninja.openapi.schema import OpenAPISchema

from web.api import jobs, keys, models, policies, workers
from web.auth import AdministratorKey, AnyKey
from web.bodies import StrictParser
from web.errors import Error, ErrorDetail, install_handlers


class Api(NinjaAPI):
    def get_openapi_schema(self, **options: Any) -> OpenAPISchema:
        """Adds the error that every route may answer with."""
        schema = super().get_openapi_schema(**options)
        for model in (Error, ErrorDetail):
            shape = model.model_json_schema(ref_template="#/components/schemas/{model}")
            shape.pop("$defs", None)
            schema["components"]["schemas"][model.__name__] = shape
        content = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
        for path in schema["paths"].values():
            for operation in path.values():
                operation["responses"]["default"] = {"description": "Error", "content": content}
        return schema

    def get_openapi_operation_id(self, operation: Any) -> str:
        # The default holds the module's path, which would leak into generated clients.
        return operation.view_func.__name__


api = Api(
    title="Maskfall",
    version="1",
    urls_namespace="api",
    parser=StrictParser(),
    auth=AdministratorKey(),
    docs=Swagger({"validatorUrl": None}),
)
install_handlers(api)
api.add_router("/jobs", jobs.router, auth=AnyKey(), tags=["jobs"])
api.add_router("/models", models.router, tags=["models"])
api.add_router("/policies", policies.router, tags=["policies"])
api.add_router("/workers", workers.router, tags=["workers"])
api.add_router("/keys", keys.router, tags=["keys"])
