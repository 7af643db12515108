import contextlib
import gc
import importlib.metadata
import os
import signal
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

import farm
import farm.compile_api
from cache.entries import Cache
from cache.stores.urls import open_store
from farm.cache_access.connections import open_cache
from farm.spec.locations import Locations
from tests.support import ROOT, need_program
from tests.support.caches import Clock
from tests.support.services import Minio, Postgres
from tests.support.warm_compiler import WarmForkServer
from workers.pools.local import LocalPool

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# XLA only gives the expected values, for small arrays, and this way it compiles in a quarter of the time. Its later
# releases lack the second flag, and abort on one that they do not know.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These take about a minute or more. Begun late, one would keep a single core busy while the rest of the run waits.
LONGEST_FIRST = ("test_campaign.py", "test_serve.py", "test_tensorflow_ops.py", "schedules/test_gpu.py")


def pytest_addoption(parser):
    parser.addoption("--emulate", metavar="GPU", help="run what the tests give the simulator under emulation instead")


def _places_of(paths):
    """Give each file a number to start by, so that those which wait for servers are spread among those that compute.

    The compiler's files never wait and are all short, so the last fifth of the run has only them.
    """
    computing = [path for path in paths if path.is_relative_to(ROOT / "tests/workers/compiler")]
    others = [path for path in paths if path not in computing]
    places = {path: number / len(computing) for number, path in enumerate(computing)}
    places |= {path: 0.8 * number / len(others) for number, path in enumerate(others)}
    firsts = enumerate(LONGEST_FIRST, -len(LONGEST_FIRST))
    return places | {path: place for place, name in firsts for path in paths if path.match(name)}


def pytest_collection_modifyitems(items):
    places = _places_of(list(dict.fromkeys(item.path for item in items)))
    items.sort(key=lambda item: places[item.path])
    # Some tests run the compiler in this process. If JAX was imported after it, JAX has undone what `ir/contexts.py`
    # does here, and MLIR's bindings would try to import a module at nearly every op, which is eight times slower.
    if contexts := sys.modules.get("workers.compiler.ir.contexts"):
        contexts.front_ir._globals.dialect_search_modules = []
    # Collections need not walk the imports and the tests again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def _private_farm(tmp_path_factory):
    """No test sees the developer's cache, server, cluster or cloud account."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("FARM_", "AWS_", "RAY_", "PG"))]:
            patch.delenv(name)
        patch.setenv("FARM_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session", autouse=True)
def _warm_pools():
    """`farm.compile` starts another pool whenever a test moves the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(farm.compile_api, "LocalPool", lambda size, limits: LocalPool(size, limits, WarmForkServer()))
        yield


@pytest.fixture(scope="session", autouse=True)
def _emulated_gpu(request):
    gpu, plain = request.config.getoption("emulate"), farm.compile

    def compile_emulated(source, target="host", **options):
        if target in ("sim", "sim64"):
            target, options = gpu, options | {"emulate": True}
        return plain(source, target, **options)

    with pytest.MonkeyPatch.context() as patch:
        if gpu:
            patch.setattr(farm, "compile", compile_emulated)
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(params=["host", "sim"])
def target(request):
    return request.param


@pytest.fixture(scope="session")
def postgres():
    need_program("initdb")
    # Tests kill the server, not the machine, so what it has written survives without a sync.
    with contextlib.closing(Postgres(fsync="off")) as running:
        yield running


@pytest.fixture(scope="session")
def minio(_private_farm):
    need_program("minio")
    thrifty = {"MINIO_SCANNER_SPEED": "slowest", "GOGC": "400"}
    with contextlib.closing(Minio(**thrifty)) as running, pytest.MonkeyPatch.context() as patch:
        for name, value in running.environment.items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(params=["folder", "s3"])
def store_url(request, tmp_path):
    return request.getfixturevalue("minio").new_store() if request.param == "s3" else str(tmp_path / "store")


@pytest.fixture(params=["sqlite", "postgresql"])
def new_index(request, tmp_path):
    """Makes a place for an index."""
    if request.param == "postgresql":
        return request.getfixturevalue("postgres").new_database
    return lambda: tmp_path / f"{uuid.uuid4().hex} 100% odd?name.sqlite"


@pytest.fixture
def open_at():
    """Opens a cache whose clock the test can move on."""
    with contextlib.ExitStack() as opened:

        def open_one(store, index, **options):
            plain = open_cache(Locations(str(store), index), **options)
            opened.callback(plain.database.close)
            return Cache(open_store(str(store)), plain.database, Clock())

        yield open_one


@pytest.fixture
def cache(store_url, new_index, open_at):
    """Each store with each database, unless the test is marked `on_usual_pairs`."""
    return open_at(store_url, new_index())
