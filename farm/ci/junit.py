"""Writes a finished job as a JUnit report, with a test case for each shard."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from farm.spec.reports import printable
from farm.spec.status import JobStatus

# These kinds of failure say nothing about the kernel and may not recur, so JUnit calls them errors.
_ERROR_KINDS = ("crash", "fault")


def write_junit(path: Path, status: JobStatus, seconds: float) -> None:
    """Write the report. `seconds` is the time of the whole build, and the cases have none of their own."""
    errors = sum(bool(each.failure and each.failure.kind in _ERROR_KINDS) for each in status.results)
    counts = {"tests": status.shards, "failures": status.failed - errors, "errors": errors, "skipped": status.cancelled}
    totals = {name: str(count) for name, count in counts.items()} | {"name": "kernel-farm", "time": f"{seconds:.3f}"}
    suite = SubElement(root := Element("testsuites", totals), "testsuite", totals)
    for result in status.results:
        case = SubElement(suite, "testcase", classname=result.kernel, name=result.target)
        if failure := result.failure:
            tag = "error" if failure.kind in _ERROR_KINDS else "failure"
            # XML cannot hold most control characters, even escaped.
            element = SubElement(case, tag, type=failure.kind, message=printable(failure.message))
            element.text = printable(result.error or "")
        elif result.is_built:
            SubElement(case, "system-out").text = f"{result.state} {result.key}"
        else:
            SubElement(case, "skipped", message=result.state)
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tostring(root, "utf-8", xml_declaration=True))
