import os
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from hrx_runtime.dispatch import targets

pytest.register_assert_rewrite("support")

from support import Backend, needs_gpu  # noqa: E402

collect_ignore = ["vllm_engine"]  # scripts/test-vllm runs those

os.environ["HRX_SIM_STRICT"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulator", help="the absolute path of another build of simulator.so")
    parser.addoption("--gpu-shard", metavar="I/N", help="only every Nth test that needs a GPU, from the Ith")
    parser.addoption("--repeats", type=int, default=250, help="how often a GPU call must give the same bits")
    parser.addoption("--threads", type=int, default=6, help="how many threads call the library at once")


def pytest_configure(config):
    if path := config.getoption("--simulator"):
        targets.SIMULATOR = replace(targets.SIMULATOR, images=path)


@pytest.hookimpl(trylast=True)  # after -k, so that the shards share what it selects
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("--gpu-shard"):
        first, step = map(int, shard.split("/"))
        items[:] = [item for item in items if needs_gpu.mark in item.iter_markers()][first::step]


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=needs_gpu)], scope="session")
def backend(request):
    return Backend(on_gpu=request.param == "gpu")


@pytest.fixture
def repeats(request):
    return range(request.config.getoption("--repeats"))


@pytest.fixture
def threads(request):
    return request.config.getoption("--threads")


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
