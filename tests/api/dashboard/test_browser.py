"""The dashboard in Chromium, against a real server. The tests share it, and come in the order of its life."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.api.dashboard.steps import downloaded, forgive, held_up, job_in, sign_in, submit
from tests.support import ADD, FARM, farm_command, function, rows, scale_by, scalings, sha256, wait_until
from tests.support.server import Server
from tests.support.services import free_port
from tests.support.weighted_model import layered_model
from workers.spec.weights import SuppliedTensor, with_table

SCRIPT = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"
UNKNOWN_OP = function(
    ["tensor<4xf32>"], ["tensor<4xf32>"], "// first", '%y0 = "tf.Nonsense"(%x0) : (tensor<4xf32>) -> tensor<4xf32>'
)


class Farm:
    """A server that can be started again at the same address."""

    def __init__(self, folder):
        self._arguments = folder, "--port", free_port(), "--workers", 1
        self.start()

    def start(self, *arguments):
        self.server = Server(*self._arguments, *arguments)
        self.client, self.url = self.server.client, self.server.url

    def close(self):
        self.server.close()


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with contextlib.closing(Farm(tmp_path_factory.mktemp("served"))) as running:
        yield running


@pytest.fixture
def page(open_page, farm):
    return open_page(farm.url)


def shell(command, folder):
    path = f"{Path(FARM).parent}:{os.environ['PATH']}"
    return subprocess.run(
        ["sh", "-c", command], cwd=folder, env={**os.environ, "PATH": path}, capture_output=True, text=True
    )


def build(farm, name, source, targets="sm_80", **options):
    return farm.client.wait(farm.client.submit([{"name": name, "source": source, "options": options}], targets))


def freeze_compiler(farm):
    """The worker then stays busy with its next shard. A frozen actor might miss a ping, and never be given one."""
    (actor,) = farm.server.named("ray::CompileActor")
    (compiler,) = (process for fork_server in actor.children() for process in fork_server.children())
    compiler.suspend()
    return compiler


def test_an_empty_farm_shows_a_command_that_fills_it(page, tmp_path):
    page.goto("/")
    assert "2 compiled" in shell(page.locator("pre").inner_text(), tmp_path).stdout
    expect(page.get_by_role("link", name="tanh", exact=True)).to_be_visible()
    expect(page.get_by_text("2 shards in this period")).to_be_visible()
    expect(page.get_by_text("No jobs yet")).to_have_count(0)


def test_a_pasted_kernel_is_watched_to_its_end_and_its_cubin_downloaded(page, farm):
    with held_up(farm.server):
        submit(page, "twice", scale_by(2))
        page.evaluate("window.neverReloaded = true")
        expect(page.locator(".grid a.running")).to_have_count(2)
        compiler = freeze_compiler(farm)
    wait_until(lambda: ">twice</a>" in farm.server.http.get("/workers").text)
    with contextlib.suppress(psutil.NoSuchProcess):
        compiler.resume()
    expect(page.locator("#state")).to_contain_text("succeeded")
    expect(page.locator(".grid a")).to_have_text(["✓", "✓"])
    expect(page.locator(".timeline rect title").first).to_contain_text("twice")
    assert page.evaluate("window.neverReloaded")

    (built, _) = farm.client.job(job_in(page)).results
    page.locator(".grid a").first.click()
    assert sha256(downloaded(page, "twice.sm_80.cubin")) == built.artifacts["cubin"]
    assert downloaded(page, "twice.mlir") == scale_by(2).encode()
    assert built.artifacts["cubin"] in page.locator("main").inner_text()
    registers = page.get_by_role("row").filter(has_text="Registers").get_by_role("cell")
    expect(registers.first).to_have_text(str(built.metadata["device_functions"][0]["registers"]))
    expect(registers).to_have_count(2)
    page.get_by_role("link", name="PTX", exact=True).click()
    expect(page.locator(".code .t-k", has_text="ld.global").first).to_be_visible()
    page.get_by_role("link", name="gfx942").click()
    expect(page.locator(".code")).to_contain_text("s_endpgm")


def test_a_failure_shows_its_line_and_a_command_that_fails_alike(page, tmp_path):
    submit(page, "odd", UNKNOWN_OP)
    expect(page.locator(".grid a")).to_have_text(["✕", "✕"])
    page.get_by_role("link", name="odd", exact=True).click()
    expect(page.locator(".marked").first).to_contain_text('"tf.Nonsense"')
    message, again = page.locator(".message").inner_text(), shell(page.locator("pre").inner_text(), tmp_path)
    assert (again.returncode, f".mlir:3:9: error [legalize]: {message}" in again.stderr) == (1, True), again.stderr
    page.get_by_role("link", name="IR before the failure").click()
    expect(page.get_by_role("heading", name="After parse")).to_be_visible()


def test_a_failed_shard_is_edited_and_keeps_its_targets_and_options(page, farm):
    options = {"tile_sizes": [64], "unroll_factors": ["16B"], "enable_ftz": True, "device": {"cores": 4}}
    failed = build(farm, "mended", f"// </textarea>\n{ADD.replace('AddV2', 'Nonsense')}", "sm_80,sm_87", **options)
    page.goto(f"/jobs/{failed.id}/shards/0")
    page.get_by_role("link", name="Edit and submit again").click()
    source = page.get_by_label("Source")
    assert source.input_value().startswith("// </textarea>\nfunc")
    source.fill(edited := source.input_value().replace("Nonsense", "AddV2"))
    page.get_by_role("button", name="Start the job").click()
    expect(page.locator("#state")).to_contain_text("succeeded")
    expect(page.locator(".related")).to_contain_text(f"A retry of{failed.id[:8]}")
    mended, alike = farm.client.job(job_in(page)), build(farm, "mended", edited, "sm_80,sm_87", **options)
    assert [(each.kernel, each.key) for each in mended.results] == [(each.kernel, each.key) for each in alike.results]


def test_a_job_is_cancelled_and_then_retried_and_each_links_to_the_other(page, farm):
    with held_up(farm.server):
        job = farm.client.submit([*scalings(range(10, 13)), {"name": "broken", "source": "nonsense"}], "sm_80")
        page.goto(f"/jobs/{job}")
        expect(page.locator(".grid a.failed")).to_have_count(1)
        page.get_by_role("button", name="Cancel job").click()
        expect(page.locator("#state")).to_contain_text("cancelled")
    page.get_by_role("button", name="Retry 3 cancelled shards").click()
    expect(page.locator("#state")).to_contain_text("succeeded")
    retry = job_in(page)
    page.get_by_role("link", name=job[:8]).click()
    expect(page.get_by_role("link", name=retry[:8])).to_have_attribute("href", f"/jobs/{retry}")
    page.get_by_role("button", name="Retry 1 failed shard").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(re.compile(r"^broken\s+✕ failed"))
    assert farm.client.job(job).cancelled == 3


def test_a_short_id_works_everywhere_unless_it_is_ambiguous(page, farm):
    job = build(farm, "twice", scale_by(2))
    page.goto("/jobs")
    short, on_server = page.locator(".job code").first.inner_text(), ("--server", farm.url)
    for path in (f"/jobs/{short}", f"/jobs/{short.upper()}/shards/0"):
        page.goto(path)
        assert "twice" in page.get_by_role("heading", level=1).inner_text()
    page.goto(f"/cache/{job.results[0].key[:12]}")
    expect(page.locator("#results")).to_contain_text("1 entry")
    assert [each.id for each in (farm.client.job(short), *farm.client.events(short))] == [job.id] * 2
    assert farm.server.http.get(f"/v1/jobs?before={short}").json()["jobs"][0]["id"] == farm.client.jobs()[1].id
    assert f"{job.id} had already succeeded" in farm_command("cancel", short, *on_server).stdout

    twin, counts = short + "0" * 24, "shards, new, hit, compiled, failed, cancelled"
    copied = f"scope, is_embedded, submitter, priority, {counts}, created_at, served_at, finished_at"
    rows(farm.server.home, f"INSERT INTO jobs (id, {copied}) SELECT '{twin}', {copied} FROM jobs WHERE id = '{job.id}'")
    refused, status = farm_command("jobs", short, *on_server), page.goto(f"/jobs/{short}").status
    rows(farm.server.home, f"DELETE FROM jobs WHERE id = '{twin}'")
    assert (status, refused.returncode) == (409, 2)
    assert re.search(f"is ambiguous.* {twin}, {job.id}", refused.stderr)
    page.get_by_role("link", name=job.id).click()
    expect(page.locator("#state")).to_contain_text("succeeded")
    forgive(page, "409")


def test_a_long_job_explains_misses_while_it_runs_and_is_on_the_overview_once_it_ends(page, farm):
    with held_up(farm.server):
        long = farm.client.submit([{"name": "early", "source": scale_by(2)}, *scalings([70])], "sm_80")
        wait_until(lambda: farm.client.job(long).hits)
        edited = farm.client.submit([{"name": "early", "source": scale_by(71)}], "sm_80")
        wait_until(lambda: farm.client.job(edited).results[0].key)
        for _ in range(6):
            build(farm, "twice", scale_by(2))
    for job in (long, edited):
        farm.client.wait(job)
    page.goto("/")
    by_end = sorted(farm.client.jobs(), key=lambda job: job.finished_at, reverse=True)
    listed = page.locator("[data-region=finished] code").all_inner_texts()
    page.goto(f"/jobs/{edited}/shards/0")
    why = page.locator(".card", has_text="Why it missed").inner_text()
    assert (listed, "The program differs" in why) == ([job.id[:8] for job in by_end[:6]], True), why


def test_a_crash_counts_though_the_next_try_succeeds(page, farm):
    compiler = freeze_compiler(farm)
    job = farm.client.submit(scalings([72]), "sm_80")
    wait_until(lambda: farm.client.workers()[0].building or farm.client.job(job).is_finished)
    with contextlib.suppress(psutil.NoSuchProcess):
        compiler.kill()
    assert farm.client.wait(job).compiled == 1
    page.goto("/workers")
    expect(page.locator("[data-label=Crashes]")).to_have_text("1")


def test_a_long_periods_chart_has_a_scale_and_figures_that_the_keyboard_reaches(page):
    for period in ("7d", "30d"):
        page.goto(f"/?period={period}")
        throughput = page.locator(".figure", has_text="Throughput")
        assert re.fullmatch(r"[1-9]\d*/(min|h|day)", throughput.locator(".axis span").first.inner_text())
    page.get_by_role("link", name="30d").focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(throughput.get_by_role("cell").first).to_have_text(re.compile(r"^\d+ compiled, \d+ hit, \d+ failed$"))


def test_a_jax_export_shows_as_mlir_and_is_edited_as_that(page, farm):
    import jax

    jax.config.update("jax_platforms", "cpu")
    shape = jax.ShapeDtypeStruct((4,), "float32")
    source = jax.export.export(jax.jit(lambda unused, x: -x), platforms=["cuda"])(shape, shape).serialize()
    job = build(farm, "exported", source)
    page.goto(f"/jobs/{job.id}/shards/0/stages/source")
    assert "stablehlo.negate %" in page.locator(".code").inner_text()
    page.get_by_role("link", name="exported").click()
    assert downloaded(page, "exported.jaxexport") == source
    page.goto(f"{page.url}/edit")
    page.get_by_role("button", name="Start the job").click()
    expect(page.locator(".grid a")).to_have_text(["●"])
    page.goto(f"/jobs/{build(farm, 'cut', source[:200]).id}/shards/0/stages/source")
    expect(page.locator("main")).to_contain_text("cannot be read")


def test_a_namespace_is_listed_and_search_finds_digests_links_and_earlier_builds(page, farm):
    def found(text):
        page.goto("/cache")
        page.get_by_label("Kernel name or digest").fill(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")
        return [" ".join(each.split()) for each in page.locator("#results tbody th").all_inner_texts()]

    action = sha256(b"an action")
    # The result of an action that printed "hi".
    farm.server.http.put(f"/bazel/team/ac/{action}", content=b"\x2a\x02hi").raise_for_status()
    for text in (action, action[:8].upper(), f"{action}/142"):
        assert found(text) == [f"team/ac/{action}"], text
    page.get_by_role("link", name="bazel", exact=True).click()
    expect(page.locator("#results h2")).to_have_text("1 entry in bazel")

    first, _ = (build(farm, "old-timer", scale_by(factor)) for factor in (2, 70))
    assert sorted(found("old-timer")) == ["old-timer", "old-timer earlier build"]
    page.get_by_role("row").filter(has_text="earlier build").get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("old-timer sm_80")
    assert first.results[0].key in page.url

    farm.client.wait(farm.client.submit_links([{"name": "old-timer", "source": scale_by(70)}], "sm_80"))
    assert (len(found("old-timer")), found("libfarm_old_timer.so")) == (3, ["old-timer"])
    page.get_by_role("link", name="old-timer").click()
    assert downloaded(page, "libfarm_old_timer.so").startswith(b"\x7fELF")


def test_a_model_lists_its_kernels_and_weights_and_each_link_leads_to_a_page(page, farm):
    build(farm, "mlp", layered_model())
    job = build(farm, "mlp", layered_model(activations={1: "sine"}))
    page.goto(f"/jobs/{job.id}")
    page.get_by_text("Figures").click()
    expect(page.get_by_role("group", name="Figures of the workers").locator("strong")).to_contain_text("1 shard in")
    page.goto(shard := f"/jobs/{job.id}/shards/0")
    expect(page.locator("#kernels")).to_contain_text("5 hit, 1 compiled")
    changed = page.locator("#kernels tr", has_text="stablehlo.sine")
    (kernel,) = (each for each in job.results[0].kernels if each.state == "compiled")
    (function,) = (each for each in job.results[0].metadata["device_functions"] if each["name"] == kernel.name)
    cells = [kernel.name, "✓ compiled", re.compile(r"\d m?s"), "1", str(function["registers"]), "stablehlo.sine", "7"]
    expect(changed.locator("th, td")).to_have_text(cells)
    changed.get_by_role("link", name="7", exact=True).click()
    expect(page.locator("#L7")).to_contain_text("stablehlo.sine")

    # This source takes its first weight from a table, under a name that is markup.
    digest, name = job.results[0].artifacts["weight:constant.0"], f"layer/{SCRIPT}"
    code = re.sub(r'dense<"0x\w+">', f'dense_resource<"{name}">', layered_model(), count=1)
    tabled = build(farm, "tabled", with_table(code.encode(), {name: SuppliedTensor(digest, 32 * 33 * 4)}))
    page.goto(f"/jobs/{tabled.id}/shards/0")
    expect(page.locator("#weights tbody tr").first).to_contain_text(re.compile(r"float32\s+32 . 33"))
    with page.expect_download() as download:
        page.locator("#weights").get_by_role("link", name=name).click()
    assert (sha256(Path(download.value.path()).read_bytes()), page.evaluate("window.ran")) == (digest, None)
    assert farm.server.http.get(f"/jobs/{tabled.id}/shards/0/stages/source?plain=true").text == code

    for path in (shard, "/cache?namespace=intermediate", f"/cache?q={sha256(layered_model().encode())}"):
        page.goto(path)
        links = page.locator("main a[href]").evaluate_all("links => links.map(link => link.href)")
        assert {link for link in links if not farm.server.http.get(link).is_success} == set()


def test_a_refused_form_keeps_its_text_and_files(page, farm):
    page.goto("/submit")
    saved = {"bom.mlir": b"\xef\xbb\xbf" + ADD.replace("\n", "\r\n").encode(), "größe 1.mlir": ADD.encode()}
    page.get_by_label("upload").set_input_files(
        [{"name": name, "mimeType": "", "buffer": saved[name]} for name in saved]
    )
    page.get_by_role("button", name="Use an example").dblclick()
    page.get_by_label("gfx942").uncheck()
    page.get_by_label("Others").fill("sm_91")
    page.get_by_role("button", name="Start the job").click()
    expect(page.get_by_role("alert")).to_contain_text("Unknown target 'sm_91'")
    forgive(page, "422")
    page.get_by_label("Others").fill(" SM_80, ")
    page.get_by_label("Others").press("Enter")
    expect(page.locator("#state")).to_contain_text("succeeded")
    pasted, one, other = farm.client.job(job_in(page)).results
    assert ([pasted.kernel, one.kernel, other.kernel], one.key) == (["kernel", "bom", "größe 1"], other.key)


def test_markup_in_names_sources_and_diagnostics_stays_text_and_every_page_fits_a_phone(page, farm):
    name = "\"'><script>window.ran=1<" + "w" * 100

    def source(factor):
        return f"// {SCRIPT}\n" + scale_by(factor).replace("@main", f'@"{SCRIPT}"')

    for factor in (20, 21):
        kernels = [
            {"name": name, "source": source(factor), "options": {"entry": SCRIPT}},
            {"name": name + "2", "source": f'"{SCRIPT}"() : () -> ()\n"tf.{SCRIPT}"(%x)'},
            {"name": name + "3", "source": ADD, "options": {"entry": SCRIPT + "w" * 200}},
        ]
        job = farm.client.wait(farm.client.submit(kernels, "sm_80"))
    assert [each.state for each in job.results] == ["compiled", "failed", "failed"]
    shard = f"/jobs/{job.id}/shards"
    paths = ["/", "/jobs", f"/jobs/{job.id}?kernel=<script>", *(f"{shard}/{number}" for number in range(3))]
    paths += [
        f"{shard}/0/stages/source",
        f"{shard}/0/stages/parse",
        "/cache?q=<script>",
        f"/cache/{job.results[0].key}",
    ]
    page.set_viewport_size({"width": 390, "height": 800})
    for path in [*paths, "/workers", f"{shard}/2/edit", "/cache?namespace=bazel"]:
        page.goto(path)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert "<script>" in page.locator("main").inner_text() or path not in paths, path
        assert page.locator("main :is(script, img)").count() == 0, path
        assert page.evaluate("[window.ran ?? 0, document.documentElement.scrollWidth]") == [0, 390], path


def test_the_keyboard_reaches_a_shard_and_updates_keep_its_place(page, farm):
    with held_up(farm.server):
        page.goto(f"/jobs/{farm.client.submit(scalings(range(30, 33)), 'sm_80,sm_90')}")
        for key in ("Tab", "Enter", "Tab", "Tab"):
            page.keyboard.press(key)
        expect(page.get_by_role("button", name="Cancel job")).to_be_focused()
        for key in ("Tab", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowUp"):
            page.keyboard.press(key)
    expect(page.locator("#state")).to_contain_text("succeeded")
    expect(page.locator(":focus")).to_have_accessible_name("compiled")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("k31 sm_90")


def test_a_lost_connection_is_shown_and_recovers_with_the_history_intact(page, farm):
    page.goto("/?period=1h")
    farm.close()
    expect(page.locator("#connection")).to_contain_text("connection to the farm is lost")
    farm.start("--max-size", "50KB")
    expect(page.locator("#connection")).to_be_empty()
    farm.client.wait(farm.client.submit([{"name": "after the restart", "source": scale_by(2)}], "sm_80"))
    expect(page.get_by_role("link", name="after the restart")).to_be_visible()
    ended = sum(job.hits + job.compiled + job.failed for job in farm.client.jobs())
    expect(page.get_by_text(f"{ended} shards in this period")).to_be_visible()
    expect(page.locator(".figure", has_text="time saved").locator(".value")).not_to_have_text("0 s")
    forgive(page, "net::ERR_")


def test_a_cache_far_over_its_budget_says_how_far(page, farm):
    page.goto("/cache")
    assert re.search(r"\d[\d,]{2,}% of the budget", page.locator("[data-region=size]").inner_text())


def test_a_token_signs_in_until_it_is_revoked(page, farm):
    token = farm.server.token("ada", "submit")
    page.goto("/jobs?state=failed")
    page.get_by_label("Token").fill("farm_wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The token is unknown or revoked.")
    page.get_by_label("Token").fill(f" {token} ")
    page.keyboard.press("Enter")
    page.wait_for_url("/jobs?state=failed")
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], token in cookie["value"]) == (True, "Lax", False)

    submit(page, "signed", scale_by(2))
    expect(page.locator("main")).to_contain_text("2 shards · ada")
    page.goto("/submit")
    page.get_by_label("Source").fill(scale_by(2))
    farm_command("token", "revoke", "ada", "--store", farm.server.home)
    expect(page.locator("#connection")).to_contain_text("signed out")
    # As if in another tab.
    page.request.post("/sign-in", form={"token": farm.server.token("bob", "submit")})
    page.get_by_role("button", name="Start the job").click()
    expect(page.locator("main")).to_contain_text("2 shards · bob")
    forgive(page, "401|403")


def test_signing_in_again_ends_the_old_session_and_an_older_tab_still_works(page, farm):
    def is_live(cookie):
        return farm.server.http.get("/pulse", headers={"Cookie": f"farm_session={cookie['value']}"}).is_success

    token, newer = farm.server.token("cy", "submit"), page.context.new_page()
    sign_in(page, token)
    cookies = page.context.cookies()
    submit(page, "odd", UNKNOWN_OP)
    expect(page.locator("#state")).to_contain_text("failed")
    sign_in(newer, token)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".related")).to_contain_text("A retry of")
    page.goto("/submit")
    sign_in(newer, token)
    cookies += page.context.cookies()
    assert list(map(is_live, cookies)) == [False, True]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    assert not is_live(cookies[1])
    forgive(page, "401|403")
