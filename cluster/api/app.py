"""Assembles the FastAPI application from the routers and the middleware."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from cluster.adapters.registry import AdapterRegistry
from cluster.api.access import AccessMiddleware
from cluster.api.adapters import adapter_routes
from cluster.api.drain import Drain
from cluster.api.errors import ErrorBody, report_errors
from cluster.api.generation import generation_routes
from cluster.api.keys import KeyRing
from cluster.api.models import model_routes
from cluster.api.status import status_routes
from cluster.api.trainers import trainer_routes
from cluster.config import ServiceConfig
from cluster.transport.client import EngineClient


def create_app(
    config: ServiceConfig,
    engine_client: EngineClient,
    registry: AdapterRegistry,
    drain: Drain | None = None,
) -> FastAPI:
    """Build the application that an ingress serves. Pass `drain` to control graceful shutdown."""
    app = FastAPI(
        title="Polyrank",
        version=version("polyrank"),
        docs_url=None,  # FastAPI's page loads unpinned scripts, so `status_routes` serves /docs
        redoc_url=None,
        responses={"default": {"model": ErrorBody, "description": "An error"}},
    )
    report_errors(app)
    # Read here and not by the middleware, which is built only at the first request, so that an
    # ingress with no key file fails to start.
    users, admins = KeyRing(config.access.api_key), KeyRing(config.access.admin_key)
    app.add_middleware(AccessMiddleware, config.access, users, admins)
    app.add_middleware((drain or Drain()).middleware)
    if origins := config.access.allowed_origins:  # outermost, so that a preflight needs no key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"],
            expose_headers=["x-polyrank-adapter", "x-polyrank-replica"],
        )  # fmt: skip
    for routes in generation_routes, model_routes, adapter_routes, trainer_routes, status_routes:
        app.include_router(routes(config, engine_client, registry))
    return app
