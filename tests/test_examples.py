import shutil
from pathlib import Path

from support import older

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_real_and_simulated_runs_agree_and_healed_cases_train(run, pytester):
    shutil.copytree(
        EXAMPLES, pytester.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__*")
    )
    simulated = run("--fitcheck-plan", "--fitcheck-probe=simulate")
    assert simulated.verdicts == ["healed", "fits", "fits", "too_big", "healed", "fits"]
    shown = (EXAMPLES.parent / "README.md").read_text("utf-8").split("```text\n")[1].split("```")[0]
    if not older("transformers", "5"):
        assert shown in simulated.out
    # Without 16-bit instructions, bf16 training takes minutes.
    real = run("--fitcheck-probe=real", "-k", "not bf16")
    real.assert_outcomes(passed=3, skipped=1)
    expected = {case["nodeid"]: case for case in simulated.cases}
    for case in real.cases:
        twin = expected[case["nodeid"]]
        assert (case["verdict"], case["effective"]) == (twin["verdict"], twin["effective"])
        assert case["source"] == "measured"
