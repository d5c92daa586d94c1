from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest

from peft_loraxs import AdapterBank
from peft_loraxs.jobs import JobQueue
from peft_loraxs.jobs.worker import Worker, WorkerOptions
from peft_loraxs.training import create_bank

from ..helpers import save_sentence_encoder
from ..serving.servers import open_client


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"))


@contextmanager
def open_service(base, location, task):
    """A server that accepts jobs, the `openai` client, and a worker that runs when `run_jobs` is called."""
    create_bank(base, location, task, r=4)
    worker = Worker(WorkerOptions(adapter=location, lease_seconds=0.2))

    def run_jobs():
        while worker.run_next_job():
            pass

    with open_client(location, training_workers=0, api_key="operator") as http, AdapterBank.open(location) as bank:

        def connect_client(key):
            return openai.OpenAI(base_url="http://127.0.0.1/v1", api_key=key, http_client=http, max_retries=0)

        names = {"base": base, "location": location, "bank": bank, "queue": JobQueue(bank), "http": http}
        yield SimpleNamespace(
            **names, worker=worker, run_jobs=run_jobs, connect_client=connect_client, client=connect_client("operator")
        )
    worker.bank.close()


@pytest.fixture
def service(encoder, location):
    with open_service(encoder, location, "classification") as service:
        yield service
