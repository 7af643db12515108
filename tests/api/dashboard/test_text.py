"""Figures, listings and commands, without a server."""

import html
import re
import shlex

import pytest
import typer.main
from hypothesis import given
from hypothesis import strategies as st

from api.cli.commands.build import compile_files
from api.cli.flags import options_from
from api.dashboard import formatting, highlighting, shell_commands
from farm.inspection.builds import Build
from workers.spec.options import Options


def plain(markup):
    return html.unescape(re.sub(r'</?span(?: class="t-\w+")?>', "", markup))


@pytest.mark.parametrize(
    ("seconds", "told"),
    [
        (0, "0 s"),
        (0.00031, "0.3 ms"),
        (0.0996, "100 ms"),
        (0.9999, "1 s"),
        (59.7, "1 min"),
        (119.6, "2 min"),
        (3725, "1 h 2 min"),
        (4e6, "1,111 h"),
    ],
)
def test_a_duration_is_rounded_once(seconds, told):
    assert formatting.duration(seconds) == told


def test_one_miss_in_thousands_is_not_a_hit_rate_of_100():
    assert [formatting.percent(share) for share in (0, 0.001, 0.5, 0.999, 1)] == ["0%", "<1%", "50%", ">99%", "100%"]
    assert [formatting.percent(share) for share in (1.001, 3.64)] == [">100%", "364%"]
    assert (formatting.number(0.001), formatting.duration(1e-5)) == ("<0.01", "<0.1 ms")


@pytest.mark.parametrize("suffix", ["mlir", "ll", "ptx", "s", "diff", "txt"])
@given(st.lists(st.sampled_from(["<script>", '"', "&amp;", "\n", "\t", "// é", "%x", "/*", " ", "@", "a.b", "\\"])))
def test_highlighting_changes_no_text_and_adds_only_its_own_tags(suffix, pieces):
    lines = highlighting.listing(text := "".join(pieces), suffix).lines
    assert [plain(line) for line in lines] == text.rstrip("\n").split("\n")
    assert not any("<script" in line for line in lines)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("before", ["", '\t"größe" ', "x" * 5000])
def test_the_mark_is_under_the_column_however_the_file_was_saved(start, end, before):
    source = start + end.join([before.encode() + b"HERE", b"next\x1b\rline", b""])
    shown = highlighting.excerpt(source, 1, len(before.encode()) + 1)
    assert (plain(shown.lines[0]), len(shown.lines)) == (shown.mark.text_before + "HERE", 2)
    assert len(shown.mark.text_before) < 100


def test_a_huge_listing_is_cut_and_says_by_how_much():
    shown = highlighting.listing("x" * 10**6 + "\nline" * 7000, "mlir")
    assert (len(shown.lines), shown.left_out, len(plain(shown.lines[0]))) == (5000, 2001, 1001)
    assert [plain(highlighting.listing("x" * 1000 + end, "txt").lines[0])[-1] for end in ("\r", "y")] == ["x", "…"]


GPU_OPTIONS = Options(
    entry="-it's $(x)",
    tile_sizes="64,16B",
    enable_ftz=True,
    device={"cores": 4, "warp_size": 32},
    host_triple="aarch64-linux-gnu",
)
CPU_OPTIONS = Options(multithread=False, peel=False, vector_size=4, reduction_2d_tile_sizes="4,8")


@pytest.mark.parametrize(("built_for", "options"), [("sm_80", GPU_OPTIONS), ("x86-64-v3", CPU_OPTIONS)])
def test_a_command_holds_every_option_and_no_name_escapes_from_it(built_for, options):
    build = Build("-$(touch x) '", built_for, options, "failed", None, "f" * 64, None)
    fetch, compile_ = map(
        shlex.split, shell_commands.reproduction(build, "f" * 64, "http://a;b", needs_token=False).split("\n")
    )
    assert fetch == ["curl", "-fsS", "-o", "_touch_x_-ffffffff.mlir", f"http://a;b/v1/blobs/{'f' * 64}", "&&"]
    (app := typer.Typer()).command()(compile_files)
    assert options_from(typer.main.get_command(app).make_context("compile", compile_[2:])) == options
