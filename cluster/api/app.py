"""The HTTP application."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from cluster.api.adapters import adapter_routes
from cluster.api.errors import report_errors
from cluster.api.generation import generation_routes
from cluster.catalogue import Catalogue
from cluster.config import ServiceConfig
from cluster.engines import Engines
from cluster.metrics import exposition
from cluster.store import Store


async def create_app(config: ServiceConfig, engines: Engines, store: Store) -> FastAPI:
    catalogue = Catalogue(config, store)
    for name, source in config.adapters.items():
        await catalogue.load(name, source)

    app = FastAPI(title="Polyrank", openapi_url=None)
    report_errors(app)
    app.include_router(generation_routes(engines, catalogue))
    app.include_router(adapter_routes(config, engines, catalogue))

    @app.get("/health")
    async def health() -> Response:
        await engines.probe()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            exposition(await engines.stats(), config.model_name), media_type=CONTENT_TYPE_LATEST
        )

    return app
