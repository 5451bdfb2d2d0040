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
