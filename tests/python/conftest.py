import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

import regard.torch

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def calls():
    """A function that gives the calls made since it was last asked, by where they ran."""
    seen = regard.torch.call_counts()

    def since():
        nonlocal seen
        before, seen = seen, regard.torch.call_counts()
        return {
            key: count - before.get(key, 0)
            for key, count in seen.items()
            if count != before.get(key, 0)
        }

    return since


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    from tiny_models import save_tiny

    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama")
    return folder


@pytest.fixture
def folder(saved_llama, tmp_path):
    """A tiny Llama's, to change."""
    return shutil.copytree(saved_llama, tmp_path / "copy")


@pytest.fixture(scope="session")
def model(saved_llama):
    return regard.Model.load(saved_llama)
