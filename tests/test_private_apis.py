"""The private parts of other libraries that the product relies on are still there, and still in use.

Most of them are overridden or patched, which would silently stop having any effect if the library renamed them.
docs/internals.md lists them all, with the tests elsewhere that cover the rest.
"""

import asyncio
import inspect
import sys

import pydantic.main
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from tests.support import ROOT
from tests.support.launcher import run_afresh
from workers.pools.ray.driver_process import SILENCE

MLIR = """
import sys
from jaxlib.mlir._mlir_libs import _mlirHlo, _stablehlo
from workers.compiler.ir.contexts import back, front, to_llvm_ir
from workers.compiler.ir.core import walk

source = "module { func.func @f(%x: tensor<f32>) { %y = stablehlo.abs %x : tensor<f32> return } }"
assert [op.name for op in walk(front.parse(source))] == ["func.func", "stablehlo.abs", "func.return"]
assert _stablehlo.get_smaller_version("1.0.0", _stablehlo.get_current_version()) == "1.0.0"
assert _stablehlo.deserialize_portable_artifact and _stablehlo.DotDimensionNumbers and _mlirHlo.DotDimensionNumbers

module = back.parse("module { llvm.func @f() { llvm.return } }")
assert [op.name for op in walk(module)] == ["llvm.func", "llvm.return"]
assert "define void @f()" in to_llvm_ir(module)
assert [name for name in sys.modules if name.endswith("_ops_gen") and "_sdy_" not in name] == []
"""
# This only imports Ray. It starts no node.
RAY = """
from inspect import getsource, signature
import ray
from workers.pools.ray.cluster import Node, RayParams, _raylet, services

node = getsource(Node)
for name in ("start_api_server", "start_monitor", "start_log_monitor", "start_raylet", "start_ray_processes"):
    assert f"self.{name}(" in node, name
for name in ("node_id", "get_session_dir_path", "kill_all_processes"):
    assert hasattr(Node, name), name
assert "self.all_processes" in node
assert "_build_python_executable_command_memory_profileable(" in getsource(services.start_raylet)
assert _raylet.persist_port and _raylet.wait_for_persisted_port
with open(_raylet.__file__, "rb") as file:
    native = file.read()
assert b"enable_pipe_based_agent_to_parent_health_check" in native and b"worker_niceness" in native
assert hasattr(ray._private.worker.global_worker, "node")
assert all(f'"{name}"' in getsource(ray.init) for name in ("_node_ip_address", "_temp_dir"))
taken = {"gcs_address", "node_ip_address", "temp_dir", "include_log_monitor", "dashboard_agent_listen_port"}
assert taken <= set(signature(RayParams).parameters)
"""


def test_mlirs_native_modules_work_without_the_generated_op_classes():
    done = run_afresh([sys.executable, "-c", MLIR], ROOT)
    assert done.returncode == 0, done.stderr


def test_ray_starts_a_node_through_the_functions_that_are_patched():
    done = run_afresh([sys.executable, "-c", RAY], ROOT, **SILENCE)
    assert done.returncode == 0, done.stderr


def test_uvicorns_protocol_has_the_hooks_and_the_state_that_a_connection_uses():
    async def protocol():
        return HttpToolsProtocol(uvicorn.Config(lambda *_: None, ws="none", log_config=None), ServerState(), {})

    made = asyncio.run(protocol())
    state = {"cycle", "expect_100_continue", "flow", "headers", "loop", "parser", "pipeline", "server_state", "tasks"}
    state |= {"timeout_keep_alive", "transport"}
    assert state <= set(vars(made))
    assert made.server_state.default_headers == []
    assert {"on_body", "on_headers_complete", "on_message_begin", "on_message_complete"} <= set(vars(HttpToolsProtocol))
    source = inspect.getsource(HttpToolsProtocol)
    for name in (
        "_start_asgi_task",
        "_unset_keepalive_if_required",
        "on_response_complete",
        "pipeline.appendleft((self.cycle, app))",
        "pipeline.pop()",
        "send_400_response",
        "url",
    ):
        assert f"self.{name}" in source
    assert list(inspect.signature(made._start_asgi_task).parameters) == ["cycle", "app"]
    for name in ("keep_alive", "more_body", "response_complete", "scope", "waiting_for_100_continue"):
        assert f"self.{name}" in inspect.getsource(RequestResponseCycle.__init__)
    for name in ("lifespan", "main_loop", "server_state", "shutdown"):
        assert f"self.{name}" in inspect.getsource(uvicorn.Server)


def test_pydantic_builds_validators_under_the_lock_that_a_fork_waits_for():
    assert "with _rebuild_lock:" in inspect.getsource(pydantic.BaseModel.model_rebuild)
    assert pydantic.main._rebuild_lock.acquire()
    pydantic.main._rebuild_lock.release()
