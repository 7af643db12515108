"""`farm.compile` and the cache behind it."""

import codecs
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import farm
from tests.support import ADD, CRASHES, assert_same, numbered, rows, scale_by, tf_op, wait_until
from workers.spec.options import UNKEYED, Options
from workers.spec.targets import TARGETS

OTHER_VALUES = {
    "entry": "main",
    "tile_sizes": [128],
    "unroll_factors": [2],
    "max_supported_rank": 4,
    "enable_ftz": True,
    "index_64bit": True,
    "plain_launches": True,
    "device": {"cores": 80},
    "host_triple": "aarch64-unknown-linux-gnu",
    "argument_shapes": {0: [4]},
    "argument_values": "1=4",
    "jit": True,
    "jit_i64_indexed_for_large_tensors": True,
    "specialize": "shapes",
    "max_variants": 2,
    "tuning": {"farm_map_0": {"block_size": 64}},
    "for_tuning": True,
    "embed_memref_prints": True,
    "emulate": True,
}
CPU_VALUES = {
    **dict.fromkeys(("vectorize", "peel", "fuse_fill", "codegen_transpose", "approximate_math", "multithread"), False),
    "pack_weights": False,
    "vector_size": 2,
    "reduction_1d_tile_size": 8,
    "reduction_2d_tile_sizes": [4, 4],
}


def test_a_second_compile_is_a_hit_with_the_same_bytes_and_the_index_has_the_times(home):
    first, second = (farm.compile(ADD, "sm_80") for _ in range(2))
    assert (first.cached, second.cached) == (False, True)
    assert (first.key, first.device_binary, first.metadata) == (second.key, second.device_binary, second.metadata)
    assert first.metadata["toolchain"]["nvidia-nvjitlink-cu12"] == "12.9.86"
    ((times,),) = rows(home, "SELECT stage_seconds FROM entry_details")
    assert (
        " ".join(json.loads(times))
        == "parse legalize specialize linalg loops schedule gpu lowlevel amend llvm ptx device host"
    )
    assert rows(home, "SELECT id FROM jobs UNION SELECT key FROM tasks") == []


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: "// a comment\n\n" + text.replace("  ", "\t"),
        lambda text: text.replace("%x", "%input").replace("%y0", "%sum").replace(" {} ", " "),
        lambda text: f"module @jit_anything {{ {text} }}",
        lambda text: text.replace("\n  return", ' loc("/home/a/model.py":3:4)\n  return'),
    ],
)
def test_spelling_changes_no_key(respell):
    clean, respelled = farm.compile(ADD, "sm_80"), farm.compile(respell(ADD), " SM_80")
    assert (respelled.key, respelled.cached) == (clean.key, True)


def test_the_program_the_target_and_each_option_change_the_key():
    assert OTHER_VALUES.keys() | CPU_VALUES.keys() == Options.model_fields.keys() - {*UNKEYED, "language"}
    whole = tf_op("AddV2", "i32")
    programs = [
        *(
            farm.compile(source, "sm_80")
            for source in (ADD, whole, tf_op("Sub"), tf_op("AddV2", "f16"), scale_by(2), scale_by(3))
        ),
        *(farm.compile(ADD, target) for target in ("sm_86", "compute_80")),
        *(farm.compile(whole, "sm_80", **{name: value}) for name, value in OTHER_VALUES.items()),
        farm.compile(whole),
        *(farm.compile(whole, **{name: value}) for name, value in CPU_VALUES.items()),
    ]
    assert len({program.key for program in programs}) == len(programs)


@pytest.mark.parametrize(("target", "ignored"), [("gfx942", {"vectorize": False}), ("host", {"tile_sizes": [64]})])
def test_an_option_that_a_target_ignores_hits_with_the_same_metadata(target, ignored):
    first, second = farm.compile(ADD, target, **ignored), farm.compile(ADD, target)
    assert (second.key, second.cached) == (first.key, True)
    assert first.metadata["options"] == Options().keyed(TARGETS[first.target])


def test_printing_changes_no_key_and_works_on_a_hit(capsys):
    quiet, loud = farm.compile(ADD, "sm_80"), farm.compile(ADD, "sm_80", print_ptx=True, print_llvmir=True)
    assert (loud.key, loud.cached) == (quiet.key, True)
    printed = capsys.readouterr().err
    assert ".visible .entry" in printed
    assert "define ptx_kernel" in printed


def test_host_is_resolved_before_it_is_hashed():
    program = farm.compile(ADD)
    assert program.target != "host"
    assert farm.compile(ADD, program.target).key == program.key


@pytest.mark.parametrize("harm", [lambda data: data[:100], lambda data: data[:-1] + b"!"])
def test_a_damaged_blob_is_compiled_again(home, harm):
    good = farm.compile(ADD)
    blob = next(home.glob(f"blobs/*/{good.metadata['artifacts']['library']}"))
    blob.write_bytes(harm(blob.read_bytes()))
    repaired = farm.compile(ADD)
    assert (repaired.cached, repaired.device_binary, blob.read_bytes()) == (
        False,
        good.device_binary,
        good.device_binary,
    )


def test_a_diagnostic_is_cached_for_its_exact_source_alone(home):
    for blank_lines in (0, 3, 0):
        with pytest.raises(farm.CompileError, match=f"<source>:{2 + blank_lines}:9"):
            farm.compile("\n" * blank_lines + tf_op("Unique"))
    assert len(rows(home, "SELECT * FROM diagnostics")) == 2


def test_a_crash_is_raised_as_one_and_not_cached(home):
    with pytest.raises(farm.CompilerCrashed, match="SIGSEGV"):
        farm.compile(CRASHES)
    assert rows(home, "SELECT * FROM diagnostics") == []


@pytest.mark.parametrize(
    ("arguments", "options", "says"),
    [
        ((ADD, "sm_8O"), {}, "Did you mean 'sm_8"),
        ((ADD, "sm_80,sm_90"), {}, "one target"),
        ((ADD,), {"tile_size": [4]}, "Did you mean 'tile_sizes'"),
        ((ADD,), {"max_supported_rank": 0}, "option `max_supported_rank`"),
        (("kernel.mlir",), {}, "give Path"),
        ((None,), {}, "give MLIR text"),
        ((b" " * (64 * 2**20 + 1),), {}, "limit of 64 MiB"),
    ],
    ids=range(7),
)
def test_bad_usage_is_explained(arguments, options, says):
    with pytest.raises(farm.UsageError, match=says):
        farm.compile(*arguments, **options)


def test_threads_may_compile_and_run_at_once(home):
    def scaled(factor):
        return farm.compile(scale_by(factor % 4), "sim")(numbered(64))

    with ThreadPoolExecutor(8) as threads:
        for factor, result in enumerate(threads.map(scaled, range(16))):
            assert_same(result, numbered(64) * (factor % 4))


def test_a_script_beside_its_own_cache_and_workers_modules_keeps_them(tmp_path, home):
    for name in ("api", "cache", "workers"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "script.py").write_text(
        "import sys, cache, farm\n"
        f"print(farm.compile({ADD!r})(1.0, 2.0), farm.Client('localhost') and 'client')\n"
        "import workers\n"
        "print(cache.MINE, sys.modules['cache'].MINE, workers.MINE, {'jaxlib', 'mlir'} & set(sys.modules))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("3.0 client\nTrue True True set()\n", "")


FORKS_IN_MID_WRITE = """
import multiprocessing, os, threading, farm
from sqlalchemy import Engine, event
from tests.support import numbered, scale_by

def last(factor):
    program = farm.compile(scale_by(factor))
    return float(program(numbered(64))[-1]), program.cached

is_writing, is_forking = threading.Event(), threading.Event()
last(1)
os.register_at_fork(before=is_forking.set)

@event.listens_for(Engine, "commit")
def linger(connection):
    if connection.connection.in_transaction and not is_forking.is_set():
        is_writing.set()
        is_forking.wait()
        threading.Event().wait(0.2)

threading.Thread(target=last, args=[1]).start()
is_writing.wait()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.apply(last, [2]), *last(2), *last(3))
"""


def test_a_process_that_is_forked_while_a_thread_compiles_shares_the_cache_with_its_parent(home):
    done = subprocess.run([sys.executable, "-c", FORKS_IN_MID_WRITE], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("128.0 False 128.0 True 192.0 False\n", "")


def test_ctrl_c_ends_a_script_without_waiting_for_the_kernel(home):
    script = "import farm; from tests.support import chain; farm.compile(chain(1000), 'sm_80', unroll_factors=64)"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as process:
        family = psutil.Process(process.pid).children
        wait_until(lambda: any(each.cpu_times().user > 1.5 for each in family(recursive=True)))
        started = family(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert [each for each in started if each.is_running()] == []
