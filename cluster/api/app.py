"""Assembles the FastAPI application from the routers and the middleware."""

from functools import partial
from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware

from cluster.adapters.registry import AdapterRegistry
from cluster.api.access import AccessMiddleware
from cluster.api.adapters import adapter_routes
from cluster.api.caller import BEARER, CallerView
from cluster.api.compare import compare_routes
from cluster.api.drain import Drain
from cluster.api.errors import ErrorBody, report_errors
from cluster.api.export import export_routes
from cluster.api.generation import generation_routes
from cluster.api.keys import KeyRing, TenantFile
from cluster.api.models import model_routes
from cluster.api.pages import page_routes
from cluster.api.request_log import log_requests
from cluster.api.status import status_routes
from cluster.api.trainers import trainer_routes
from cluster.api.usage import usage_routes
from cluster.config import ServiceConfig
from cluster.generation.admission import Admission
from cluster.generation.metering import Metering
from cluster.generation.service import GenerationService
from cluster.state.storage import open_storage
from cluster.state.usage import UsageLedger
from cluster.transport.client import EngineClient


def create_app(
    config: ServiceConfig,
    engine_client: EngineClient,
    registry: AdapterRegistry,
    drain: Drain | None = None,
    metering: Metering | None = None,
) -> FastAPI:
    """Build the application that an ingress serves.

    Pass `drain` to control graceful shutdown, and `metering` to share limits with other ingresses.
    """
    app = FastAPI(
        title="Polyrank",
        version=version("polyrank"),
        docs_url=None,  # FastAPI's page loads unpinned scripts, so `page_routes` serves /docs
        redoc_url=None,
        responses={"default": {"model": ErrorBody, "description": "An error"}},
    )
    report_errors(app)
    # Read here and not by the middleware, which is built only at the first request, so that an
    # ingress with no key file fails to start.
    users, admins = KeyRing(config.access.api_key), KeyRing(config.access.admin_key)
    app.add_middleware(
        AccessMiddleware, config.access, users, admins, TenantFile(config.access.tenants)
    )
    app.add_middleware((drain or Drain()).middleware)
    if config.log_requests:
        app.add_middleware(log_requests)
    if origins := config.access.allowed_origins:  # outermost, so that a preflight needs no key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"],
            expose_headers=["x-polyrank-adapter", "x-polyrank-replica"],
        )  # fmt: skip
    metering = metering or Metering(UsageLedger(open_storage(config.state_dir)), Admission())
    app.state.view_for = partial(
        CallerView, config=config, registry=registry, ledger=metering.ledger
    )
    app.state.service = service = GenerationService(config, engine_client, registry, metering)
    for router in (
        generation_routes(service),
        compare_routes(service),
        model_routes(config, engine_client),
        adapter_routes(config, engine_client),
        export_routes(config),
        usage_routes(),
        trainer_routes(config, engine_client),
        status_routes(config, engine_client),
    ):
        app.include_router(router, dependencies=[Depends(BEARER)])
    app.include_router(page_routes())
    return app
