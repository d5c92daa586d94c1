"""The server's view of the bank: who a key belongs to, and what a name means at this moment. Also the metrics."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..bank import AdapterBank, BankError
from ..bank.job_records import Totals
from ..bank.records import MAX_NAME_BYTES
from ..checkpoint.vectors import AdapterVector
from ..jobs.queue import read_totals
from .engines import ServedAdapter
from .schemas import RequestError

logger = logging.getLogger(__name__)
_BANK_TIMEOUT_SECONDS = 10
_BANK_THREADS = 8


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "loraxs_requests", "Requests by route and HTTP status.", ["route", "status"], registry=registry
        )
        self.errors = Counter("loraxs_errors", "Failed requests, streams included.", ["status"], registry=registry)
        self.tokens = Counter("loraxs_tokens", "Prompt and completion tokens.", ["kind"], registry=registry)
        self.admitted = Gauge("loraxs_admitted_requests", "Requests that are running or waiting.", registry=registry)
        self.queued = Gauge(
            "loraxs_queued_sequences", "Sequences that wait for a slot in the batch.", registry=registry
        )
        self.first_token = Histogram(
            "loraxs_time_to_first_token_seconds", "From a request's arrival.", registry=registry
        )
        self.bank_reads = Histogram("loraxs_bank_read_seconds", "Reads of the bank.", registry=registry)
        self.bank_errors = Counter("loraxs_bank_errors", "Reads of the bank that failed.", registry=registry)
        self.queued_jobs = Gauge("loraxs_queued_jobs", "The bank's waiting and running jobs.", registry=registry)
        self.failed_jobs = Gauge("loraxs_failed_jobs", "The bank's jobs that have failed.", registry=registry)


class Caller(NamedTuple):
    has_key: bool
    name: str | None = None  # the one name that a customer's key opens. None opens everything.
    key: str = ""  # a customer's
    can_train: bool = False


@dataclass
class Catalog:
    base_name: str
    bank: AdapterBank | None = None
    adapters: Mapping[str, AdapterVector] = field(default_factory=dict)  # one adapter under its names, without a bank
    api_key: str | None = None
    is_key_required: bool = False  # whatever the bank says
    metrics: ServerMetrics = field(default_factory=ServerMetrics)

    def __post_init__(self) -> None:
        self._executor = ThreadPoolExecutor(_BANK_THREADS)  # so that a slow query delays nothing else
        self._keys = _BatchReader(lambda keys: self._read_bank(lambda bank: bank.check_keys(keys)))
        self._entries = _BatchReader(lambda names: self._read_bank(lambda bank: _read_entries(bank, names)))

    async def authenticate_caller(self, key: str) -> Caller:
        if self.api_key and hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
            return Caller(has_key=True)
        is_required = self.is_key_required or bool(self.api_key)
        if self.bank is not None:
            access = await self._keys.read_value(key)
            if access.name is not None:
                return Caller(True, access.name, key, access.can_train)
            is_required |= access.is_key_required
        if is_required:
            raise RequestError(401, "The API key is missing or wrong.")
        return Caller(has_key=False)

    def list_names(self, caller: Caller) -> list[str]:
        """A bank's names are never listed, except a customer's own."""
        return [caller.name] if caller.name is not None else [self.base_name, *list(self.adapters)[:1]]

    async def find_adapter(self, caller: Caller, name: str, revision: int | None = None) -> ServedAdapter:
        """Return the adapter as the bank has it at this moment. A forbidden name looks like an unknown one."""
        if caller.name in (None, name) and len(name.encode(errors="surrogatepass")) <= MAX_NAME_BYTES:
            if self.bank is not None and (adapter := await self._read_adapter(caller, name, revision)):
                return adapter
            if caller.name is None and revision is None and name in (self.base_name, *self.adapters):
                return ServedAdapter(name, self.adapters.get(name), None)
        suffix = "" if revision is None else f" in revision {revision}"
        raise RequestError(404, f"The model does not exist{suffix}.", "model_not_found")

    async def _read_adapter(self, caller: Caller, name: str, revision: int | None) -> ServedAdapter | None:
        if revision is None:
            adapter = await self._entries.read_value(name)
        else:
            adapter = await self._read_bank(lambda bank: _read_revision(bank, name, revision))
        # After the read: since the request's headers arrived, the name may have been deleted and given to another user.
        is_revoked = caller.name is not None and (await self._keys.read_value(caller.key)).name != name
        return None if is_revoked else adapter

    async def check_bank(self) -> None:
        if self.bank is not None:
            await self._read_bank(lambda bank: bank.settings)

    async def update_job_metrics(self) -> None:
        """The other metrics matter most while the bank is down, so a failure keeps the earlier values."""
        with suppress(RequestError):
            totals = Totals() if self.bank is None else await self._read_bank(read_totals)
            self.metrics.queued_jobs.set(totals.unfinished)
            self.metrics.failed_jobs.set(totals.failed)

    def report_bank_error(self, error: Exception) -> RequestError:
        self.metrics.bank_errors.inc()
        logger.error(str(error) or "A read of the bank timed out.")  # it names a path, which is not for the client
        return RequestError(503, "The bank of adapters cannot be used.")

    async def _read_bank[Result](self, job: Callable[[AdapterBank], Result]) -> Result:
        assert self.bank is not None
        try:
            with self.metrics.bank_reads.time():
                async with asyncio.timeout(_BANK_TIMEOUT_SECONDS):
                    return await asyncio.get_running_loop().run_in_executor(self._executor, job, self.bank)
        except (BankError, TimeoutError) as error:
            raise self.report_bank_error(error) from None


class _BatchReader[Value]:
    """Concurrent requests share one read of the bank. It starts after they all have asked, so no value is stale."""

    def __init__(self, read_values: Callable[[list[str]], Awaitable[Mapping[str, Value]]]) -> None:
        self._read_values = read_values
        self._keys: list[str] = []
        self._next_read: asyncio.Task[Mapping[str, Value]] | None = None

    async def read_value(self, key: str) -> Value:
        if self._next_read is None:
            self._keys = []
            self._next_read = asyncio.create_task(self._read_batch())
        keys = self._keys
        keys.append(key)
        try:
            return (await asyncio.shield(self._next_read))[key]
        except RequestError:
            if len(keys) == 1:
                raise
        return (await self._read_values([key]))[key]  # another user's entry may be the damaged one

    async def _read_batch(self) -> Mapping[str, Value]:
        await asyncio.sleep(0)  # the requests that are ready join it
        self._next_read = None
        return await self._read_values(self._keys)


def _read_entries(bank: AdapterBank, names: list[str]) -> dict[str, ServedAdapter | None]:
    vectors, revisions = bank.get_versioned(names)
    return {name: ServedAdapter(name, vectors[name], revisions[name]) if name in vectors else None for name in names}


def _read_revision(bank: AdapterBank, name: str, revision: int) -> ServedAdapter | None:
    try:
        return ServedAdapter(name, bank.get_revision(name, revision), revision)
    except BankError:
        raise
    except KeyError, ValueError:
        return None
