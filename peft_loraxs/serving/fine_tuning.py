"""OpenAI's routes for files and fine-tuning jobs, and the operator's routes for one entry. They call `JobQueue`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ..bank import AdapterBank, BankError
from ..bank.job_records import File, Job
from ..bank.maintenance import describe_entry
from ..jobs import AccessError, JobQueue, LimitError, NotFoundError
from ..jobs.queue import DEFAULT_FILE_SECONDS, MAX_FILE_BYTES, Delivery
from ..training import merge_classes, remove_class, rename_class
from .admission import read_body, read_json
from .catalog import Catalog
from .fairness import FairSlots
from .job_schemas import EntryRequest, JobRequest
from .schemas import Json, RequestError

_THREADS = 8
_FORM_BYTES = 1 << 16  # of a form, besides its file
_UPLOAD_TIMEOUT_SECONDS = 300
_STATUSES = {AccessError: 403, NotFoundError: 404, LimitError: 429, ValueError: 400}
# Each route's required fields, which are the arguments of its function after the bank and the name.
_ENTRY_ROUTES: dict[str, tuple[tuple[str, ...], Callable[..., Json]]] = {
    "show": ((), describe_entry),
    "history": ((), lambda bank, name: {"data": [x.to_dict() for x in bank.list_revisions(name)]}),
    "rollback": (("revision",), lambda bank, name, number: {"revision": bank.restore_revision(name, number)}),
    "keys/create": (("can_train",), lambda bank, name, can_train: {"key": bank.create_key(name, can_train)}),
    "keys/list": ((), lambda bank, name: {"data": [x.to_dict() for x in bank.list_keys(name)]}),
    "keys/revoke": (("key_id",), lambda bank, name, key_id: {"revoked": bank.revoke_key(key_id, name) is None}),
    "classes/rename": (("class_name", "new_name"), lambda *arguments: {"revision": rename_class(*arguments)}),
    "classes/merge": (("target", "sources"), lambda *arguments: {"revision": merge_classes(*arguments)}),
    "classes/remove": (("class_name",), lambda *arguments: {"revision": remove_class(*arguments)}),
}
Handler = Callable[[Request, JobQueue], Awaitable[Json | bytes]]


class FineTuningService:
    def __init__(self, catalog: Catalog, max_request_bytes: int) -> None:
        self.catalog = catalog
        self.bank = cast(AdapterBank, catalog.bank)
        self.max_request_bytes = max_request_bytes
        self.slots = FairSlots(_THREADS)  # they also bound the uploads that are in memory
        self._executor = ThreadPoolExecutor(_THREADS)  # a write that waits for the bank's lock delays no prediction

    def build_routes(self) -> list[Route]:
        handlers: dict[tuple[str, str], Handler] = {
            ("POST", "files"): self.create_file,
            ("GET", "files"): lambda request, queue: self._list_page(request, queue.list_files, _describe_file),
            ("GET", "files/{id}"): partial(self._call_with_id, lambda queue, x: _describe_file(queue.get_file(x))),
            ("GET", "files/{id}/content"): partial(self._call_with_id, JobQueue.read_file),
            ("DELETE", "files/{id}"): partial(self._call_with_id, _delete_file),
            ("POST", "fine_tuning/jobs"): self.create_job,
            ("GET", "fine_tuning/jobs"): lambda request, queue: self._list_page(
                request, queue.list_jobs, _describe_job
            ),
            ("GET", "fine_tuning/jobs/{id}"): partial(
                self._call_with_id, lambda queue, x: _describe_job(queue.get_job(x))
            ),
            ("GET", "fine_tuning/jobs/{id}/events"): self.list_events,
            ("POST", "fine_tuning/jobs/{id}/cancel"): partial(
                self._call_with_id, lambda queue, x: _describe_job(queue.cancel_job(x))
            ),
            ("DELETE", "models/{id:path}"): partial(self._call_with_id, _delete_model),
        }
        handlers |= {("POST", f"bank/{path}"): partial(self.manage_entry, *x) for path, x in _ENTRY_ROUTES.items()}
        return [
            Route(f"/v1/{path}", partial(self._handle_request, x), methods=[method])
            for (method, path), x in handlers.items()
        ]

    async def _handle_request(self, handler: Handler, request: Request) -> Response:
        caller = request.scope["caller"]
        if caller.name is not None and not caller.can_train:
            raise RequestError(403, "This key may not train.")
        request.scope["arrival_time"] = time.time()
        queue = JobQueue(self.bank, None if caller.name is None else caller.key, self.catalog.base_name)
        try:
            async with self.slots.hold_slot(caller.name):
                result = await handler(request, queue)
        except BankError as error:
            raise self.catalog.report_bank_error(error) from None
        except tuple(_STATUSES) as error:
            status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
            raise RequestError(status, str(error), "limit_exceeded" if status == 429 else None) from None
        return (
            Response(result, media_type="application/octet-stream")
            if isinstance(result, bytes)
            else JSONResponse(result)
        )

    async def _run_in_thread[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    async def _call_with_id(
        self, function: Callable[[JobQueue, str], Json | bytes], request: Request, queue: JobQueue
    ) -> Json | bytes:
        return await self._run_in_thread(function, queue, request.path_params["id"])

    async def _list_page(
        self, request: Request, list_values: Callable[[str, int], Sequence], describe: Callable[..., Json]
    ) -> Json:
        query = dict(request.query_params)
        limit = int(query.pop("limit", 100))
        if not 0 < limit <= 10_000 or query.items() - {
            ("order", "desc"),
            ("purpose", "fine-tune"),
            ("after", query.get("after")),
        }:
            raise RequestError(400, "A list is newest first, and takes only `after` and a `limit` of 1 to 10,000.")
        values = await self._run_in_thread(list_values, query.get("after", ""), limit + 1)
        return {"object": "list", "data": list(map(describe, values[:limit])), "has_more": len(values) > limit}

    async def create_file(self, request: Request, queue: JobQueue) -> Json:
        if not request.headers.get("content-type", "").startswith("multipart/form-data"):
            raise RequestError(415, "Send the file as multipart/form-data.")
        chunks = read_body(request.headers, request.receive, MAX_FILE_BYTES + _FORM_BYTES, _UPLOAD_TIMEOUT_SECONDS)
        try:
            form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=4).parse()
        except MultiPartException as error:
            raise RequestError(400, error.message) from None
        try:
            if not isinstance(upload := form.get("file"), UploadFile) or form.get("purpose") != "fine-tune":
                raise RequestError(400, 'The form needs a `file`, and the `purpose` "fine-tune".')
            lifetime = int(str(form.get("expires_after[seconds]", DEFAULT_FILE_SECONDS)))
            content = await upload.read()
        finally:
            await form.close()
        return _describe_file(await self._run_in_thread(queue.create_file, upload.filename or "", content, lifetime))

    async def create_job(self, request: Request, queue: JobQueue) -> Json:
        body = JobRequest.from_body(await read_json(request.headers, request.receive, self.max_request_bytes))
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        delivery = Delivery(is_retry, request.headers.get("idempotency-key"), request.scope["arrival_time"])
        files = (body.training_file, body.training_rows, body.validation_file)
        arguments = (body.model, *files, body.suffix, body.to_options(), body.metadata, delivery)
        return _describe_job(await self._run_in_thread(queue.create_job, *arguments))

    async def list_events(self, request: Request, queue: JobQueue) -> Json:
        def list_page(after: str, limit: int) -> list[Json]:
            job = queue.get_job(request.path_params["id"])
            events = [
                {"id": f"ftevent-{index:04}", "object": "fine_tuning.job.event", "type": "message"}
                | {"created_at": created_at, "message": message, "level": "info"}
                for index, (created_at, message) in enumerate(job.events)
            ]
            events[-1]["level"] = "error" if job.error else "info"
            return [event for event in reversed(events) if not after or str(event["id"]) < after][:limit]

        return await self._list_page(request, list_page, dict)

    async def manage_entry(
        self, fields: tuple[str, ...], function: Callable[..., Json], request: Request, queue: JobQueue
    ) -> Json:
        _require_operator(queue)
        body = EntryRequest.from_body(await read_json(request.headers, request.receive, self.max_request_bytes))
        arguments = [getattr(body, name) for name in fields]
        if None in arguments or body.model_fields_set - {"model", *fields}:
            raise RequestError(400, f"This route takes exactly these fields: {', '.join(('model', *fields))}.")
        if not await self._run_in_thread(self.bank.__contains__, body.model):
            raise NotFoundError("The model does not exist.")
        try:
            return await self._run_in_thread(function, self.bank, body.model, *arguments)
        except KeyError:
            raise NotFoundError("The model or the key does not exist.") from None


def _require_operator(queue: JobQueue) -> None:
    if queue.key is not None:
        raise AccessError("Only the operator's key opens this route.")


def _delete_file(queue: JobQueue, file_id: str) -> Json:
    queue.delete_file(file_id)
    return {"id": file_id, "object": "file", "deleted": True}


def _delete_model(queue: JobQueue, name: str) -> Json:
    _require_operator(queue)
    try:
        del queue.bank[name]
    except KeyError:
        raise NotFoundError("The model does not exist.") from None
    return {"id": name, "object": "model", "deleted": True}


def _describe_file(file: File) -> Json:
    fields = {"id": file.id, "object": "file", "purpose": "fine-tune", "status": "processed", "bytes": file.size}
    return fields | {"filename": file.filename, "created_at": file.created_at, "expires_at": file.expires_at}


def _describe_job(job: Job) -> Json:
    names = {"n_epochs": "num_train_epochs", "batch_size": "per_device_train_batch_size"}
    names["learning_rate_multiplier"] = "learning_rate_multiplier"
    return {
        "id": job.id,
        "object": "fine_tuning.job",
        "model": job.model,
        "status": job.status,
        "created_at": int(job.created_at),
        "finished_at": job.finished_at,
        "fine_tuned_model": job.name if job.status == "succeeded" else None,
        "error": job.error and job.error | {"param": None},
        "hyperparameters": {name: job.options.get(option, "auto") for name, option in names.items()},
        "seed": job.options.get("seed", 42),
        "organization_id": "loraxs",
        "result_files": [],
        "training_file": "",
        **job.request_fields,
        **job.result,
    }
