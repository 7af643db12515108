import contextlib

import pytest

import farm
from tests.support import farm_command, files_under, scalings, sha256
from tests.support.server import Server

JOB = {"kernels": scalings([1]), "targets": ["sim"]}
# Each with the scope that it takes.
REQUESTS = [
    ("read", "GET", "/v1/jobs", {}),
    ("read", "GET", "/metrics", {}),
    ("read", "POST", "/v1/cache/lookup", {"json": JOB}),
    ("read", "POST", "/v1/cache/explain", {"json": JOB}),
    ("read", "PROPFIND", "/sccache/a/b/", {}),
    ("cache-write", "MKCOL", "/sccache/a/b/", {}),
    ("cache-write", "PUT", "/ccache/ab/cdef", {}),
    ("cache-write", "PUT", f"/bazel/cas/{sha256(b'')}", {}),
    ("cache-write", "PUT", "/jax/key", {}),
    ("cache-write", "PUT", "/inductor/key", {}),
    ("submit", "POST", "/v1/jobs", {"json": JOB}),
    ("submit", "PUT", f"/v1/blobs/{sha256(b'')}", {}),
    ("admin", "POST", "/v1/admin/gc", {"json": {}}),
]


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    """A server that was open when it started, with a token named for each scope."""
    with contextlib.closing(Server(tmp_path_factory.mktemp("locked"), FARM_LOG_LEVEL="debug")) as server:
        assert server.http.get("/v1/jobs").status_code == 200
        server.while_open = {
            (method, tool): server.http.request(method, f"/{tool}/open")
            for tool in ("ccache", "inductor", "jax")
            for method in ("PUT", "GET", "DELETE")
        }
        server.tokens = {name: server.token(name, name) for name in ("read", "submit", "cache-write", "admin")}
        yield server


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize(("needed", "method", "path", "options"), REQUESTS)
def test_a_route_takes_its_scope(locked, needed, method, path, options):
    for headers in ({}, bearer("farm_" + "0" * 64), {"Authorization": "Basic !"}):
        refusal = locked.http.request(method, path, headers=headers, **options)
        assert (refusal.status_code, "Basic" in refusal.headers["www-authenticate"]) == (401, True)
    for scope, token in locked.tokens.items():
        answer = locked.http.request(method, path, headers=bearer(token), **options)
        assert (
            answer.is_success if needed == "read" or scope in (needed, "admin") else f"scope '{needed}'" in answer.text
        )


def test_even_an_open_server_wants_a_token_for_code_that_a_framework_loads(locked):
    statuses = [answer.status_code for answer in locked.while_open.values()]
    assert statuses == [*(200, 200, 200), *(401, 404, 401), *(401, 404, 401)]
    assert "--scope cache-write:jax" in locked.while_open["PUT", "jax"].text


def test_a_token_for_one_tools_cache_writes_to_no_other(locked):
    headers = bearer(locked.token("jax-only", "cache-write:jax"))
    assert [locked.http.request(each, "/jax/a", headers=headers).status_code for each in ("PUT", "DELETE")] == [200] * 2
    for path in ("/inductor/a", "/triton/a", "/ccache/a", f"/v1/blobs/{sha256(b'')}"):
        assert locked.http.put(path, headers=headers).status_code == 403


def test_a_token_may_be_basics_password_or_its_user(locked):
    token = locked.tokens["read"]
    for credentials in (("anybody", token), (token, "")):
        assert locked.http.get("/v1/jobs", auth=credentials).status_code == 200


def test_with_tokens_any_host_is_answered_but_no_other_sites_page(locked):
    headers = {**bearer(locked.tokens["read"]), "Host": "farm.example"}
    assert locked.http.get("/v1/jobs", headers=headers).status_code == 200
    assert locked.http.get("/v1/jobs", headers={**headers, "Origin": "https://other.example"}).status_code == 403
    assert locked.http.get("/healthz").status_code == 200


def test_no_token_writes_a_compile_result(locked):
    for method in ("PUT", "POST"):
        path = f"/v1/cache/{'0' * 64}"
        assert locked.http.request(method, path, headers=bearer(locked.tokens["admin"]), json={}).status_code == 405


def test_a_job_is_cancelled_by_its_submitter_or_an_admin_and_a_revoked_token_does_nothing(locked):
    created = farm_command("token", "create", "ci", "--scope", "read, submit", "--store", locked.home).stdout.strip()
    owner, other, admin = (
        farm.Client(locked.url, token) for token in (created, locked.tokens["submit"], locked.tokens["admin"])
    )
    job = owner.submit(scalings(range(100, 400)), "sm_80")
    with pytest.raises(farm.AccessDenied, match="the job is ci's"):
        other.cancel(job)
    assert (admin.cancel(job).state, owner.cancel(job).submitter) == ("cancelled", "ci")

    farm_command("token", "revoke", "ci", "--store", locked.home)
    with pytest.raises(farm.AccessDenied, match="unknown or revoked"):
        owner.job(job)
    done = farm_command("jobs", "--server", locked.url)
    assert (done.returncode, "FARM_TOKEN" in done.stderr) == (2, True)


def test_a_priority_above_the_default_takes_its_scope(locked, caplog):
    def granted(token, priority):
        with farm.Client(locked.url, token) as client:
            jobs = [start(scalings([1]), "sm_80", priority=priority) for start in (client.submit, client.submit_links)]
            return {client.cancel(job).priority for job in jobs}

    assert (granted(locked.tokens["submit"], 100), granted(locked.tokens["submit"], -5)) == ({0}, {-5})
    assert "takes the scope 'priority'" in caplog.text
    assert granted(locked.tokens["admin"], 100) == granted(locked.token("release", "submit, priority"), 100) == {100}


def test_no_token_is_stored_listed_or_logged(locked):
    listed = farm_command("token", "list", "--store", locked.home).stdout
    everything = b"".join([*files_under(locked.home).values(), listed.encode(), locked.log().encode()])
    assert "cache-write" in listed
    assert [token for token in locked.tokens.values() if token.encode() in everything] == []


def test_a_hot_blob_takes_a_token_like_any_other(locked):
    path, token = f"/v1/blobs/{sha256(b'hot')}", locked.token("brief", "submit")
    locked.http.put(path, content=b"hot", headers=bearer(token))

    def statuses(headers):
        return {locked.http.get(path, headers=headers).status_code for _ in range(4)}

    assert (statuses(bearer(token)), statuses({})) == ({200}, {401})
    farm_command("token", "revoke", "brief", "--store", locked.home)
    assert (statuses(bearer(locked.tokens["read"])), statuses(bearer(token))) == ({200}, {401})
