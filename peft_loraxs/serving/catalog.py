"""Who a request's key belongs to, and what its `model` means."""

import asyncio
import hmac
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from ..bank import AdapterBank, BankError
from ..bank.records import MAX_NAME_BYTES
from ..checkpoint.vector_type import AdapterVector
from .engines.base import ServedAdapter
from .errors import RequestError
from .metrics import ServerMetrics

logger = logging.getLogger(__name__)
_BANK_TIMEOUT_SECONDS = 10
_BANK_THREADS = 8


class Caller(NamedTuple):
    has_key: bool
    name: str | None = None  # the one name that a customer's key opens. None opens everything.
    key: str = ""  # a customer's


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

    async def authenticate_caller(self, key: str) -> Caller:
        if self.api_key and hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
            return Caller(has_key=True)
        is_required = self.is_key_required or bool(self.api_key)
        if self.bank is not None:
            access = await self._read_bank(lambda bank: bank.check_key(key))
            if access.name is not None:
                return Caller(True, access.name, key)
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
            if self.bank is not None and (
                adapter := await self._read_bank(lambda bank: _read_entry(bank, caller, name, revision))
            ):
                return adapter
            if caller.name is None and revision is None and name in (self.base_name, *self.adapters):
                return ServedAdapter(name, self.adapters.get(name), None)
        suffix = "" if revision is None else f" in revision {revision}"
        raise RequestError(404, f"The model does not exist{suffix}.", "model_not_found")

    async def check_bank(self) -> None:
        if self.bank is not None:
            await self._read_bank(lambda bank: bank.settings)

    async def _read_bank[Result](self, job: Callable[[AdapterBank], Result]) -> Result:
        assert self.bank is not None
        try:
            with self.metrics.bank_reads.time():
                async with asyncio.timeout(_BANK_TIMEOUT_SECONDS):
                    return await asyncio.get_running_loop().run_in_executor(self._executor, job, self.bank)
        except (BankError, TimeoutError) as error:
            self.metrics.bank_errors.inc()
            logger.error(str(error) or "A read of the bank timed out.")  # it names a path, which is not for the client
            raise RequestError(503, "The bank of adapters cannot be read.") from None


def _read_entry(bank: AdapterBank, caller: Caller, name: str, revision: int | None) -> ServedAdapter | None:
    try:
        if revision is None:
            vectors, revisions = bank.get_versioned([name])
            adapter = ServedAdapter(name, vectors[name], revisions[name])
        else:
            adapter = ServedAdapter(name, bank.get_revision(name, revision), revision)
    except BankError:
        raise
    except KeyError, ValueError:
        return None
    # After the read: since the request's headers arrived, the name may have been deleted and given to another user.
    is_revoked = caller.name is not None and bank.check_key(caller.key).name != name
    return None if is_revoked else adapter
