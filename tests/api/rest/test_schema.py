"""Requests that Schemathesis makes from the server's own description of itself."""

import subprocess
import sys
from pathlib import Path

import pytest

# These take the body of `POST /v1/jobs`, or nearly, and trying each bound of each of its fields takes long.
LIKE_JOBS = """[[operations]]
include-path = ["/v1/links", "/v1/cache/lookup", "/v1/cache/explain"]
phases.coverage.enabled = false
"""


@pytest.mark.parametrize("settings", [LIKE_JOBS, pytest.param("", marks=pytest.mark.large)], ids=["sample", "all"])
def test_no_request_gets_a_server_error(start_server, postgres, tmp_path, settings):
    # PostgreSQL is the stricter of the two about what a value may hold.
    server = start_server("--db", postgres.new_database(), "--workers", "1")
    options = ["--checks=not_a_server_error", "--seed=1", "--max-examples=3", "--generation-database=none"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *options]
    # Its own folder: the server's holds modules that must not be imported.
    (tmp_path / "fuzzing").mkdir()
    (tmp_path / "fuzzing/schemathesis.toml").write_text(settings)
    done = subprocess.run(command, cwd=tmp_path / "fuzzing", capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:]
    assert server.metric("farm_http_requests_total", route="/v1/jobs", status="202") > 0
    assert [event for event in server.events() if event["level"] == "error" or event.get("status", 0) >= 500] == []
