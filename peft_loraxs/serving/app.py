"""The routes, and `create_app` and `serve_adapters`, which assemble a server."""

import asyncio
import gc
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import cast

import uvicorn
from accelerate import PartialState
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from ..bank import AdapterBank, BankError
from ..bank.attachment import attach_bank
from ..bank.entries import read_class_statistics
from ..bank.schema import BankSchema
from ..checkpoint.vectors import get_adapter_vector
from ..config import LoraXSConfig
from ..files.directories import redact_passwords
from ..inference.loading import AdapterSource, ModelOptions, open_bank
from ..inference.predictor import Predictor
from ..jobs.processes import supervise_worker
from ..jobs.queue import erase_expired_records
from ..tasks import TASKS
from ..tasks.base import EncodingOptions
from ..tasks.generation import GenerationTask
from . import schemas
from .admission import AdmissionMiddleware, RequestContext, ServeOptions, is_loopback
from .catalog import Catalog
from .completions import create_completion
from .encoders import EncoderService
from .engines import Engine
from .generation import GenerationService
from .responses import create_response
from .schemas import RequestError

_DRAIN_TIMEOUT_SECONDS = 30
_EXPIRY_SECONDS = 10
_POST_PATHS = sorted({path for task_class in TASKS for path in task_class.routes})
Handler = Callable[[RequestContext], Awaitable[Response]]


def serve_adapters(adapter: AdapterSource, vllm_arguments: Sequence[str] = (), **options: object) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the running requests. `options` are as in `ServeOptions`."""
    settings = ServeOptions(adapter=adapter, **options)  # type: ignore[arg-type]
    app = create_app(adapter, vllm_arguments, **options)
    uvicorn.run(
        app,
        host=settings.host,
        port=settings.port,
        access_log=False,
        lifespan="on",
        timeout_graceful_shutdown=_DRAIN_TIMEOUT_SECONDS,
    )


def create_app(adapter: AdapterSource, vllm_arguments: Sequence[str] = (), **options: object) -> ASGIApp:
    """Load the model, and return an ASGI application."""
    settings = ServeOptions(adapter=adapter, **options)  # type: ignore[arg-type]
    if min(settings.batch_size, settings.max_requests, settings.max_request_bytes) < 1:
        raise ValueError("`batch_size=`, `max_requests=` and `max_request_bytes=` must be at least 1.")
    if settings.kv_cache_bytes is not None and settings.kv_cache_bytes < 1:
        raise ValueError("`kv_cache_bytes=` must be at least 1.")
    bank = open_bank(adapter, None) if settings.training_workers is None else _open_writable_bank(settings)
    is_exposed = not is_loopback(settings.host)
    if is_exposed and not (settings.api_key or (bank is not None and bank.settings.requires_key)):
        raise ValueError(
            f"`host='{settings.host}'` opens the server to others, so it needs `api_key=` or $LORAXS_API_KEY."
        )
    predictor, engine = _load_engine(settings, bank, vllm_arguments)
    catalog = Catalog(predictor.model.name_or_path, bank, api_key=settings.api_key, is_key_required=is_exposed)
    if bank is None:
        path = Path(str(adapter)).expanduser()
        names = path.resolve().name if path.exists() else str(adapter), str(adapter)
        vector = read_class_statistics(path, get_adapter_vector(predictor.model).cpu())
        catalog.adapters = dict.fromkeys(names, vector)
    handlers = _create_handlers(predictor, engine, catalog)
    if settings.engine == "vllm":
        predictor.model.to("meta")  # vLLM loads its own weights
        gc.collect()
    return AdmissionMiddleware(_build_router(handlers, engine, catalog, settings), catalog, settings, _POST_PATHS)


def _open_writable_bank(options: ServeOptions) -> AdapterBank:
    """A bank that has had a key needs one for ever, so the server cannot become open later."""
    if (options.training_workers or 0) < 0 or not options.max_job_seconds > 0:
        raise ValueError("`training_workers=` must be at least 0, and `max_job_seconds=` above 0.")
    if options.training_workers and not all(
        isinstance(x, str | os.PathLike | None) for x in (options.model_name_or_path, options.tokenizer)
    ):
        raise ValueError("Workers load their own model, so pass `model_name_or_path=` and `tokenizer=` by name.")
    if (bank := open_bank(options.adapter, None, read_only=False)) is None:
        raise ValueError("`training_workers=` needs a bank as `adapter=`. `loraxs bank create` makes an empty one.")
    if not (options.api_key or bank.settings.requires_key):
        raise ValueError(
            "`training_workers=` lets requests change the bank, so it needs `api_key=` or $LORAXS_API_KEY."
        )
    bank.check_writable()
    return bank


async def _run_background_jobs(bank: AdapterBank, options: ServeOptions) -> None:
    """Keep the workers running, and erase expired files even if there is no worker."""
    values = {x.name: getattr(options, x.name) for x in fields(ModelOptions)}
    values |= {"adapter": bank.private_location, "max_job_seconds": options.max_job_seconds}
    async with asyncio.TaskGroup() as tasks:
        for _ in range(options.training_workers or 0):
            tasks.create_task(supervise_worker(values))
        while True:
            with suppress(BankError):
                await asyncio.to_thread(erase_expired_records, bank)
            await asyncio.sleep(_EXPIRY_SECONDS)


def _load_engine(
    options: ServeOptions, bank: AdapterBank | None, vllm_arguments: Sequence[str]
) -> tuple[Predictor, Engine | None]:
    def load_predictor() -> Predictor:
        # Each thread that runs torch keeps its own thread pool, and together they would outnumber the cores.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(_load_predictor, options, bank).result()

    if options.engine == "vllm":
        from .engines.vllm_engine import VllmEngine, parse_vllm_arguments

        if options.load_in_4bit or options.load_in_8bit:
            raise ValueError("With `engine='vllm'`, pass vLLM's own --quantization.")
        if options.kv_cache_bytes is not None:
            raise ValueError("With `engine='vllm'`, pass vLLM's own --kv-cache-memory-bytes.")
        arguments = parse_vllm_arguments(list(vllm_arguments))
        arguments |= {"dtype": options.dtype or "auto", "trust_remote_code": options.trust_remote_code}
        predictor = load_predictor()
        return predictor, VllmEngine(predictor, options.batch_size, arguments, load_predictor)
    if vllm_arguments:
        raise ValueError(
            f"{redact_passwords(vllm_arguments[0])} is not a flag of `loraxs serve`. Further flags go to vLLM, with "
            "`engine='vllm'`."
        )
    from .engines.transformers_engine import TransformersEngine

    predictor = load_predictor()
    return predictor, TransformersEngine(
        predictor, options.kv_cache_bytes
    ) if "/v1/completions" in predictor.task.routes else None


def _load_predictor(options: ServeOptions, bank: AdapterBank | None) -> Predictor:
    device = None if options.engine == "vllm" else PartialState().device
    loaded = options.load_adapter(options.adapter if bank is None else bank, None, device, is_name_required=False)
    if bank is None:  # one adapter is served like the entry of a bank, but from memory
        if not isinstance(loaded.model.active_peft_config, LoraXSConfig):
            raise ValueError(f"{options.adapter} is not a LoRA-XS adapter.")
        with options.apply_base_policy():
            attach_bank(BankSchema.from_model(loaded.model, "default", "float32"), lambda names: {}, loaded.model)
    return Predictor(options.load_task(loaded, EncodingOptions()), bank, None, options.batch_size)


def _create_handlers(predictor: Predictor, engine: Engine | None, catalog: Catalog) -> dict[str, Handler]:
    handlers: dict[str, Handler]
    if engine is None:
        encoder = EncoderService(predictor, catalog.metrics)
        handlers = {
            "/v1/classify": encoder.classify_texts,
            "/classify": encoder.classify_texts,
            "/v1/rerank": encoder.rank_documents,
            "/v1/embeddings": encoder.embed_texts,
        }
    else:
        service = GenerationService(cast(GenerationTask, predictor.task), engine, predictor.batch_size, catalog.metrics)
        handlers = {
            "/v1/completions": lambda x: create_completion(service, schemas.CompletionRequest.from_body(x.body), x),
            "/v1/chat/completions": lambda x: create_completion(service, schemas.ChatRequest.from_body(x.body), x),
            "/v1/responses": lambda x: create_response(service, schemas.ResponsesRequest.from_body(x.body), x),
        }
    return {path: handlers[path] for path in predictor.task.routes}


def _build_router(
    handlers: dict[str, Handler], engine: Engine | None, catalog: Catalog, options: ServeOptions
) -> ASGIApp:
    async def handle_post(request: Request) -> Response:
        if (handler := handlers.get(request.scope["route_path"])) is None:
            raise RequestError(400, f"This server's model does not have that route. Use {' or '.join(handlers)}.")
        return await handler(request.scope["context"])

    async def get_health(request: Request) -> Response:
        await catalog.check_bank()
        return Response(status_code=200 if engine is None or engine.is_healthy() else 503)

    async def get_metrics(request: Request) -> Response:
        if request.scope["caller"].name is not None:
            raise RequestError(403, "Only the operator's key opens /metrics.")
        await catalog.update_job_metrics()
        return Response(generate_latest(catalog.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(request: Request) -> Response:
        return JSONResponse(
            {"object": "list", "data": list(map(_describe_model, catalog.list_names(request.scope["caller"])))}
        )

    async def get_model(request: Request) -> Response:
        adapter = await catalog.find_adapter(request.scope["caller"], request.path_params["name"])
        return JSONResponse(_describe_model(adapter.name))

    async def reject_path(*_: object) -> None:
        raise RequestError(404, "There is no such route.")

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        if engine is not None:
            await engine.start()
        jobs = None
        if options.training_workers is not None:
            jobs = asyncio.create_task(_run_background_jobs(cast(AdapterBank, catalog.bank), options))
        yield
        if jobs is not None:
            jobs.cancel()
            await asyncio.wait([jobs])
        if engine is not None:
            await engine.stop()

    routes = [Route(path, handle_post, methods=["POST"]) for path in _POST_PATHS]
    routes += [Route("/health", get_health), Route("/metrics", get_metrics)]
    routes += [Route("/v1/models", list_models), Route("/v1/models/{name:path}", get_model)]
    if options.training_workers is not None:
        from .fine_tuning import FineTuningService  # imports Trainer, which takes seconds

        routes += FineTuningService(catalog, options.max_request_bytes).build_routes()
    return Router(routes, redirect_slashes=False, default=reject_path, lifespan=lifespan)


def _describe_model(name: str) -> schemas.Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "loraxs"}
