"""The IR that docs/internals.md shows is what the compiler makes."""

import re

from tests.support import ROOT
from workers.compiler import pipeline
from workers.spec.messages import CompileRequest, SourceRequest
from workers.spec.options import Options

LISTING = r"```\w*\n(.*?)```"


def normalized(text):
    """Drop the names of values and the spacing, which any change renumbers."""
    return re.sub(r"\s+", " ", re.sub(r"%[\w.]+", "%", text)).strip()


def test_the_walkthrough_has_every_stage_and_its_real_ir():
    page = (ROOT / "docs/internals.md").read_text("utf-8")
    introduction, *sections = page.partition("### One kernel")[2].partition("\n### ")[0].split("\n#### ")
    source = re.search(LISTING, introduction, re.DOTALL)[1].encode()
    compiles = (CompileRequest.of("sm_80", Options()),)
    (outcome,) = pipeline.run(SourceRequest(source=source, compiles=compiles, dump_stages=True))

    for section, (name, dump) in zip(sections, outcome.dumps.items(), strict=True):
        assert section.startswith(f"`{name[3:].partition('.')[0]}`")
        lines = [normalized(line) for line in dump.splitlines()]
        for shown in re.search(LISTING, section, re.DOTALL)[1].splitlines():
            pattern = ".*".join(map(re.escape, normalized(shown).split("...")))
            assert any(re.fullmatch(pattern, line) for line in lines), f"{name} has no line like: {shown}"
