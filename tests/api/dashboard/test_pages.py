"""The dashboard with tokens, on PostgreSQL and MinIO, mostly by plain HTTP."""

import contextlib
import html
import re

import httpx
import pytest
from playwright.sync_api import expect

import farm
from tests.api.dashboard.steps import downloaded, forgive, held_up, job_in, sign_in, submit
from tests.support import CRASHES, chain, farm_command, scale_by, scalings, sha256, wait_until
from tests.support.server import Server

HTML = {"Accept": "text/html"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, postgres, minio):
    places = "--db", (index := postgres.new_database()), "--store", minio.new_store()
    started = Server(tmp_path_factory.mktemp("served"), *places, "--workers", 1, FARM_COMPILE_MEMORY_MIB="500")
    with contextlib.closing(started) as running:
        running.index = index
        running.tokens = {
            name: farm_command("token", "create", name, "--scope", scope, *places).stdout.strip()
            for name, scope in {"reader": "read", "ada": "submit", "bob": "submit", "root": "admin"}.items()
        }
        running.http.headers["Authorization"] = f"Bearer {running.tokens['root']}"
        with farm.Client(running.url, running.tokens["ada"]) as running.ada:
            yield running
        assert [event for event in running.events() if "exception" in event] == []


@pytest.fixture
def visitor(server):
    with contextlib.ExitStack() as opened:

        def arrive(name=None):
            http = opened.enter_context(
                httpx.Client(base_url=server.url, headers=HTML, trust_env=False, verify=False, timeout=60)
            )
            if name:
                http.post("/sign-in", data={"token": server.tokens[name]})
                http.form = {"form_token": re.search(r'name="form_token" value="(\w+)"', http.get("/").text)[1]}
            return http

        yield arrive


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text.partition("<main")[2])).split())


def build(server, name, source, targets="sm_80", **options):
    return server.ada.wait(server.ada.submit([{"name": name, "source": source, "options": options}], targets))


def test_a_stranger_is_sent_to_sign_in_and_sees_nothing(server, visitor):
    job, stranger = build(server, "secret", scale_by(1)), visitor()
    shard, entry = f"/jobs/{job.id}/shards/0", f"/cache/{job.results[0].key}"
    paths = ["/jobs", f"/jobs/{job.id}", shard, f"{shard}/stages/ptx", entry, f"{entry}/stages/source", "/cache"]
    for path in ["/", *paths, "/workers", "/submit", f"/files/{job.results[0].artifacts['cubin']}/x"]:
        assert stranger.get(path).headers["location"].startswith("/sign-in"), path
        assert stranger.get(path, headers={"Accept": "*/*"}).status_code == 401
        assert server.http.get(path).status_code == 200, path
    for path in ("/submit", f"/jobs/{job.id}/cancel", f"/jobs/{job.id}/retry/failed"):
        assert stranger.post(path).status_code == 401


def test_a_cookie_opens_no_rest_route_and_is_dead_after_signing_out(visitor):
    root, thief = visitor("root"), visitor()
    thief.cookies.update(root.cookies)
    assert (thief.get("/").status_code, thief.get("/v1/jobs").status_code) == (200, 401)
    root.post("/sign-out", data=root.form)
    assert (thief.get("/").status_code, thief.post("/sign-out").status_code, dict(root.cookies)) == (303, 303, {})


@pytest.mark.parametrize(
    "wanted", ["//localhost:1", "/\\localhost", "http://localhost:1", "/\t/localhost", "/a\r\nb: c"]
)
def test_signing_in_leads_to_no_other_site(server, visitor, wanted):
    assert visitor().post("/sign-in", data={"token": server.tokens["ada"], "next": wanted}).headers["location"] == "/"


def test_behind_tls_the_cookie_is_secure(server, visitor):
    origin = {"Origin": server.url.replace("http", "https")}
    assert (
        "Secure"
        in visitor().post("/sign-in", data={"token": server.tokens["ada"]}, headers=origin).headers["set-cookie"]
    )


def test_a_form_from_another_site_does_nothing(server, visitor):
    ada, before = visitor("ada"), len(server.ada.jobs())
    form = {"source": scale_by(1), "targets": "sm_80"}
    refused = [
        ada.post("/submit", data=form),
        ada.post("/submit", data=form | visitor("bob").form),
        ada.post("/submit", data=form | {"form_token": "é"}),
        ada.post("/submit", data=form | ada.form, headers={"Origin": "http://127.0.0.1:1"}),
        ada.post("/submit", data=form | ada.form, headers={"Sec-Fetch-Site": "same-site"}),
        ada.post("/sign-out"),
    ]
    assert ({each.status_code for each in refused}, len(server.ada.jobs())) == ({403}, before)
    assert ada.post("/submit", data=form | ada.form).status_code == 303


def test_scopes_decide_what_is_offered_and_what_is_done(server, visitor):
    visitors = {name: visitor(name) for name in ("reader", "bob", "ada", "root")}
    with held_up(server, server.index):
        job = server.ada.submit(scalings([1000]), "sm_80")
        offered = [name for name, http in visitors.items() if "Cancel job" in http.get(f"/jobs/{job}").text]
        answers = [http.post(f"/jobs/{job}/cancel", data=http.form).status_code for http in visitors.values()]
    assert (offered, answers, server.ada.job(job).state) == (["ada", "root"], [403, 403, 303, 303], "cancelled")
    reader = visitors["reader"]
    assert "Retry" not in words(reader.get(f"/jobs/{job}")) and "may only read" in words(reader.get("/submit"))
    for path in ("/submit", f"/jobs/{job}/retry/cancelled"):
        assert "lacks the scope 'submit'" in words(reader.post(path, data=reader.form))


def test_a_miss_is_explained_by_the_build_before_it_even_after_later_ones(server):
    first = build(server, "edited", scale_by(40))
    with farm.Client(server.url, server.tokens["bob"], project="bob's") as bob:
        bobs = [bob.wait(bob.submit([{"name": "edited", "source": scale_by(factor)}], "sm_80")) for factor in (48, 49)]
    second = build(server, "edited", scale_by(41), "sm_80,sm_90", tile_sizes=[64])
    third = build(server, "edited", scale_by(42))
    server.http.post("/v1/admin/purge", json={"keys": [third.results[0].key]}).raise_for_status()
    assert "since been evicted" in words(server.http.get(f"/jobs/{third.id}/shards/0"))
    fourth = build(server, "edited", scale_by(42))

    def why(job, position=0):
        return words(server.http.get(f"/jobs/{job.id}/shards/{position}")).partition("Why it missed")[2]

    assert "No kernel of this name had been built for sm_80" in why(first)
    assert re.search(
        r"differs.* - %0 .*4\.0+e\+01.* \+ %0 .*4\.10+e\+01.*tile_sizes was unset, and is \[64\]", why(second)
    )
    assert "had been built for sm_90" in why(second, 1)
    assert "Nothing differs" in why(fourth)
    assert re.search(r" - %0 .*4\.80+e\+01.* \+ %0 .*4\.90+e\+01", why(bobs[1]))
    assert why(build(server, "edited", scale_by(42))) == ""


def test_every_kind_of_target_has_its_page_and_every_link_on_it_works(server):
    job = build(server, "kinds", scale_by(50), "sm_80,compute_80,gfx1100,x86-64-v3,sim")
    for position, result in enumerate(job.results):
        page = server.http.get(f"/jobs/{job.id}/shards/{position}")
        links = set(re.findall(r'href="([^"#]+)"', page.text.partition("<main")[2]))
        assert {digest for digest in result.artifacts.values() if f"/files/{digest}" not in page.text} == set()
        stages = server.http.get(f"/jobs/{job.id}/shards/{position}/stages/last").text.partition("<main")[2]
        for link in links | set(re.findall(r'href="([^"#]+)"', stages)):
            assert server.http.get(link).status_code == 200, link
    for stage, on_others in (("ptx", "ptx ptx device cpu device"), ("gpu", "gpu gpu gpu cpu gpu")):
        tabs = (
            server.http.get(f"/jobs/{job.id}/shards/0/stages/{stage}")
            .text.partition('"Targets"')[2]
            .partition("</nav>")[0]
        )
        shown = [
            re.search(r"After (\w+)", server.http.get(link).text)[1] for link in re.findall(r'href="([^"]+)"', tabs)
        ]
        assert shown == on_others.split()
    ptx = server.http.get(f"/jobs/{job.id}/shards/1/stages/ptx?plain=true")
    assert sha256(ptx.content) == job.results[1].artifacts["ptx"]


def test_the_cache_is_searched_by_name_or_any_digest(server):
    (result,) = build(server, "Needle_100%", scale_by(60)).results
    server.http.put("/ccache/ab/needle", content=b"an object").raise_for_status()

    def found(text):
        return re.findall(r'href="/cache/(\w+)', server.http.get("/cache", params={"q": text}).text)

    source = sha256(scale_by(60).encode())
    for text in ("needle", " LE_100% ", result.key[:6], result.artifacts["cubin"].upper(), f"sha256:{source}"):
        assert found(text) == [result.key], text
    assert found("N_edle") == found("\0") == found("'") == []
    (key,) = found("ab/needle")
    assert found(sha256(b"an object")[:10]) == [key]
    assert "ab/needle" in words(server.http.get(f"/cache/{key}"))
    build(server, "twin", scale_by(60))
    assert "Needle_100% sm_80" in words(server.http.get(f"/cache/{result.key}", params={"kernel": "Needle_100%"}))


def test_each_namespace_has_its_own_hit_rate(server):
    server.http.put("/triton/there", content=b"x").raise_for_status()
    for path in ("/triton/there",) * 3 + ("/triton/absent", f"/bazel/ac/{'0' * 64}"):
        server.http.get(path)
    server.http.head("/triton/absent")
    server.ada.lookup_keys([build(server, "k", scale_by(1)).results[0].key, "0" * 64])
    rows = ("triton 1 3 1 75%", "bazel 0 0 1 0%", r"farm lookups . 1 1 50%")
    wait_until(lambda: all(re.search(row, words(server.http.get("/cache"))) for row in rows))
    assert server.metric("farm_lookups_total", namespace="triton", result="hit") == 3


def test_a_crash_counts_against_its_worker_and_its_source_still_shows(server):
    # It parses, and so reaches a worker, where it passes the memory limit.
    job = build(server, "slow", chain(1000), unroll_factors=[64])
    assert job.results[0].failure.kind == "crash"
    (worker,) = wait_until(lambda: [each for each in server.ada.workers() if each.crashes])
    assert (worker.crashes, worker.building, worker.memory > 10**8) == (1, (), True)
    assert "The compiler crashed" in words(server.http.get(f"/jobs/{job.id}/shards/0"))
    assert (
        'class="failed"'
        in server.http.get(f"/jobs/{job.id}").text.partition('class="timeline"')[2].partition("</svg>")[0]
    )
    deep = build(server, "deep", CRASHES)
    assert "func.func" in words(server.http.get(f"/jobs/{deep.id}/shards/0/stages/source"))
    assert "SIGSEGV" in words(server.http.get(f"/jobs/{deep.id}/shards/0/stages/parse"))


def test_jobs_are_filtered(server):
    failed, passed = build(server, "k", "nonsense"), build(server, "k", scale_by(1))

    def listed(**filters):
        text = server.http.get("/jobs", params=filters).text
        return [job.state for job in (failed, passed) if job.id in text]

    assert (listed(), listed(state="failed", submitter="ada ")) == (["failed", "succeeded"], ["failed"])
    assert (listed(submitter="bob"), listed(submitter="\0"), listed(before=passed.id)) == ([], [], ["failed"])


def test_an_open_page_is_sent_only_what_has_changed(server):
    def update():
        return server.http.get("/jobs?submitter=ada", headers={"Farm-Regions": held}).json()

    held = "=".join(
        re.search(r'data-region="(\w+)" data-version="(\w+)"', server.http.get("/jobs?submitter=ada").text).groups()
    )
    assert update()["regions"] == []
    job = build(server, "k", scale_by(1))
    assert [job.id in region for region in update()["regions"]] == [True]


@pytest.mark.parametrize(
    ("form", "told"),
    [
        ({"source": " \r\n"}, "Paste a kernel, or choose a file."),
        ({"targets": []}, "Pick at least one target."),
        ({"other_targets": "host"}, "differs between machines"),
        ({"name": "a/b"}, "cannot name a kernel"),
        ({"other_options": "[" * 50_000}, "Other options are a JSON object"),
        ({"tile_sizes": "lots"}, "Option tile_sizes : 'lots' is not a whole number"),
    ],
)
def test_a_bad_form_comes_back_as_it_was_filled_in(server, form, told):
    sent = {"source": "\n</textarea>kept", "targets": "sm_90"} | form
    answer = server.http.post("/submit", data=sent)
    assert (answer.status_code, told in words(answer)) == (422, True), words(answer)
    assert html.unescape(re.search(r"<textarea[^>]*>\n(.*?)</textarea>", answer.text, re.DOTALL)[1]) == sent["source"]


def test_bad_addresses_and_bodies_get_a_page_that_says_so(server):
    job = build(server, "k", scale_by(1)).id
    absent = ["/jobs/x", f"/jobs/{'0' * 32}", f"/jobs/{job}/shards/1", f"/jobs/{job}/shards/{10**30}", "/static/x"]
    absent += [f"/jobs/{job}/shards/0/stages/x", f"/cache/{'0' * 64}", f"/files/{'0' * 64}/x"]
    bad = ["/?period=1y", "/jobs?state=x", "/jobs?before=%00", f"/jobs/{job}?page=0", "/cache?q=" + "x" * 2000]
    bad += ["/cache?namespace=%00", f"/cache?q=k&page={10**30}"]
    for path in absent + bad:
        answer = server.http.get(path)
        assert (answer.status_code, 'id="reason"' in answer.text) == (404 if path in absent else 400, True), path
    assert "bad value for 'state'" in words(server.http.get(f"/jobs/{job}?state=running"))
    assert server.http.get("/jobs/").headers["location"] == "/jobs"
    assert server.http.get(f"/jobs/{job}?page={10**30}&kernel=%00").status_code == 200
    assert "has no failed shards" in words(server.http.post(f"/jobs/{job}/retry/failed"))
    assert server.http.post("/submit", content=b"x", headers={"Content-Type": "multipart/form-data"}).status_code == 400
    assert server.http.post("/sign-in", data={"token": "x" * 20_000}).status_code == 413


def test_a_browser_submits_cancels_retries_and_downloads_through_outages(server, postgres, minio, open_page, visitor):
    def click(tab, name):
        tab.get_by_role("button", name=name).click()

    sign_in(page := open_page(server.url), server.tokens["ada"])
    other_tab, stranger = page.context.new_page(), visitor()
    other_tab.goto("/submit")
    other_tab.get_by_label("Source").fill(scale_by(81))
    with contextlib.ExitStack() as outage:
        with held_up(server, server.index):
            submit(page, "sturdy", scale_by(80))
            expect(page.locator(".grid a.running")).to_have_count(2)
            outage.enter_context(minio.stopped())
        job = job_in(page)
        click(other_tab, "Start the job")
        expect(other_tab.get_by_role("alert")).to_contain_text("s3://")
        expect(page.locator("main")).to_contain_text("The farm is held up")
        with postgres.stopped():
            click(page, "Cancel job")
            expect(page.get_by_role("alert")).to_contain_text("index")
            expect(page.locator("#connection")).to_contain_text("out of date")
            answer = wait_until(lambda: (found := stranger.get("/")).status_code == 503 and found)
            assert "The index cannot be used. This page keeps trying." in words(answer)
        expect(page.locator("#connection")).to_be_empty()
        click(page, "Cancel job")
        click(page, "Retry 2 cancelled shards")
        expect(page.locator(".related")).to_contain_text(f"A retry of{job[:8]}")
    click(other_tab, "Start the job")
    for tab in (page, other_tab):
        expect(tab.locator("#state")).to_contain_text("succeeded")
    (built, _) = server.ada.job(job_in(page)).results
    page.locator(".grid a").first.click()
    expect(page.get_by_role("heading", name="Downloads")).to_be_visible()
    with minio.stopped():
        assert downloaded(page, "sturdy.sm_80.cubin") is None
    assert sha256(downloaded(page, "sturdy.sm_80.cubin")) == built.artifacts["cubin"]
    forgive(page, "503")
