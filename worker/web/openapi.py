"""The OpenAPI 3.1 document, generated from the types that the endpoints take and return."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, Literal, NamedTuple, Self, get_type_hints

import msgspec

API_PREFIX = "/api/v1"
IDEMPOTENCY_HEADER = "Idempotency-Key"
REFERENCE_TEMPLATE = "#/components/schemas/{name}"
ERROR_DESCRIPTIONS = frozendict(
    {
        400: "A parameter or the body is invalid.",
        401: "The token is missing or wrong.",
        403: "The token's role, the author's name, the host or the origin is not permitted.",
        404: "The asset, sensor, episode, finding or model does not exist.",
        503: "The database or Kafka is unavailable.",
    }
)
IDEMPOTENCY_PARAMETER = frozendict(
    {
        "name": IDEMPOTENCY_HEADER,
        "in": "header",
        "description": "Requests with the same key, author and body act once.",
        "schema": {"type": "string"},
    }
)

type Schema = dict[str, Any]


class ErrorResponse(msgspec.Struct, frozen=True):
    """The body of every response with a status of 400 or more."""

    error: str


class Endpoint(NamedTuple):
    """`request_type` holds the path and query parameters of a GET, or the body of a POST."""

    method: Literal["get", "post"]
    path: str
    operation_id: str
    summary: str
    request_type: Any
    response_type: Any
    status: int = 200

    @classmethod
    def from_function(cls, path: str, function: Callable[..., object]) -> Self:
        """Describe a GET by the name, docstring, last parameter and return type of `function`."""
        *_, request_type, response_type = get_type_hints(function).values()
        return cls("get", path, function.__name__, function.__doc__ or "", request_type, response_type)


def build_openapi_document(endpoints: Sequence[Endpoint]) -> Schema:
    body_types = [endpoint.request_type for endpoint in endpoints if endpoint.method == "post"]
    types = [ErrorResponse, *body_types, *(endpoint.response_type for endpoint in endpoints)]
    references, components = msgspec.json.schema_components(types, ref_template=REFERENCE_TEMPLATE)
    reference_by_type = dict(zip(types, references, strict=True))
    paths: dict[str, Schema] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method] = _build_operation(endpoint, reference_by_type)
    return {
        "openapi": "3.1.0",
        "info": {"title": "plantwatch", "version": version("plantwatch")},
        "servers": [{"url": "."}],  # relative to the document, so that it holds behind a proxy
        "security": [{"bearer": []}, {"basic": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {scheme: {"type": "http", "scheme": scheme} for scheme in ("bearer", "basic")},
        },
    }


def _build_operation(endpoint: Endpoint, reference_by_type: dict[Any, Schema]) -> Schema:
    def describe_body(body_type: Any, description: str) -> Schema:
        return {"description": description, "content": {"application/json": {"schema": reference_by_type[body_type]}}}

    responses = {str(endpoint.status): describe_body(endpoint.response_type, "Success.")}
    responses |= {str(status): describe_body(ErrorResponse, text) for status, text in ERROR_DESCRIPTIONS.items()}
    operation = {"operationId": endpoint.operation_id, "summary": endpoint.summary, "responses": responses}
    if endpoint.method == "get":
        return operation | {"parameters": _list_parameters(endpoint)}
    responses["409"] = describe_body(ErrorResponse, "The state that the request assumes has changed.")
    request_body = describe_body(endpoint.request_type, "The request.") | {"required": True}
    return operation | {"parameters": [dict(IDEMPOTENCY_PARAMETER)], "requestBody": request_body}


def _list_parameters(endpoint: Endpoint) -> list[Schema]:
    path_names = re.findall(r"{(\w+)}", endpoint.path)
    definitions = msgspec.json.schema(endpoint.request_type)["$defs"]
    parameters = []
    for name, schema in definitions[endpoint.request_type.__name__]["properties"].items():
        parameter = {"name": name, "in": "path" if name in path_names else "query", "required": name in path_names}
        if description := schema.pop("description", None):
            parameter["description"] = description
        # An optional parameter is omitted, never null.
        alternatives = [option for option in schema.get("anyOf", [schema]) if option != {"type": "null"}]
        parameters.append(parameter | {"schema": alternatives[0]})
    return parameters
