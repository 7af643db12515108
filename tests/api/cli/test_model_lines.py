from api.cli.model_lines import explained_models
from farm.spec.status import ExplainedResult, KernelResult


def test_a_large_model_for_four_targets_fits_a_screen():
    origin = {"ops": [f"stablehlo.op{at}" for at in range(30)], "lines": ["\x1b[2J" + "long/" * 40 + "model.py:7"] * 64}
    kernels = [
        KernelResult(name=f"farm_map_{at:016}", key="", state="compiled", seconds=at, launches=1, **origin)
        for at in range(400)
    ]
    (text,) = explained_models(
        [ExplainedResult(kernel="m", target=name, state="hit", kernels=kernels) for name in "abcd"]
    )
    heading, slowest, *_, last = lines = text.splitlines()
    assert heading == "m for a, b, c, d was built from 400 kernels: 0 cached, 400 compiled in 319200.00 s"
    assert ("1596.00 s" in slowest, "model.py:7" in slowest, "390 more kernels" in last) == (True, True, True)
    assert (len(lines), max(map(len, lines)) < 140, "\x1b" in text) == (12, True, False)
