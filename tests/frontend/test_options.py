import pytest

DECLARED = "import pytest\n@pytest.mark.fits(memory='2GiB')\ndef test_it(): pass"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--fitcheck-target=t5", "--fitcheck-target: unknown card 't5'; did you mean 't4'?"),
        ("--fitcheck-target=a100", "several sizes: a100-40gb or a100-80gb"),
        ("--fitcheck-target=0xt4", "has no cards"),
        ("--fitcheck-target=", "name at least one card"),
        ("--fitcheck-memory=2GiG", "did you mean '2GiB'?"),
        ("--fitcheck-probe=simulated", "did you mean 'simulate'?"),
        ("--fitcheck-heal=al", "did you mean 'all'?"),
        ("--fitcheck-json=.", "is a folder"),
        ("--fitcheck-json=test_it.py/report.json", "cannot write"),
        ("-ofitcheck_timeout=soon", "fitcheck_timeout: 'soon' is not a positive number"),
        ("-ofitcheck_headroom=10", "is not a share"),
        ("-ofitcheck_cards=x: memry=1GiB", "did you mean 'memory'?"),
        ("-ofitcheck_cards=x: memory=1GiB", "needs its memory and compute capability"),
    ],
)
def test_a_bad_value_is_a_short_usage_error(run, option, message):
    done = run(option, source=DECLARED)
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert message in done.text
    assert "Traceback" not in done.text


def test_a_flag_wins_over_its_ini_twin(run, pytester):
    pytester.makeini("[pytest]\nfitcheck_memory = 1GiB")
    assert run(source=DECLARED).verdicts == ["too_big"]
    assert run("--fitcheck-memory=3GiB").verdicts == ["fits"]


def test_the_ini_file_can_turn_it_on(pytester):
    pytester.makeini("[pytest]\nfitcheck = true\nfitcheck_memory = 1GiB")
    pytester.makepyfile(DECLARED)
    pytester.runpytest().assert_outcomes(skipped=1)


def test_users_can_add_cards(run, pytester):
    pytester.makepyprojecttoml("""
[tool.pytest.ini_options]
fitcheck_cards = ["slice: memory=1.5GiB capability=9.0"]
fitcheck_timeout = 20
""")
    done = run("--fitcheck-plan", "--fitcheck-target=slice,Tesla T4", source=DECLARED)
    assert done.verdicts == ["too_big", "fits"]
    assert done.cases[0]["capacity_bytes"] == 3 << 29


@pytest.mark.parametrize("table", ["tool.pytest.ini_options", "tool.pytest"])
def test_every_setting_takes_tomls_own_types(run, pytester, table):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("this table came with pytest 9")
    pytester.makepyprojecttoml(f"""
[{table}]
fitcheck = "true"
fitcheck_plan = true
fitcheck_target = ["t4", "mine"]
fitcheck_cards = {{ mine = {{ memory = "3GiB", capability = 8.6 }} }}
fitcheck_memory = {3 << 29}
fitcheck_heal = true
fitcheck_report = ["a.md", "a.html"]
fitcheck_fail_on = ["healed", "drift"]
fitcheck_max_skips = 0
fitcheck_timeout = 2.5
fitcheck_headroom = 0
fitcheck_wait = 10
fitcheck_max_attempts = 3
fitcheck_drift_tolerance = 0.25
fitcheck_cpu_metering = false
""")
    done = run(source=DECLARED)
    assert [(case["target"], case["capacity_bytes"]) for case in done.cases] == [
        ("t4", 3 << 29),
        ("mine", 3 << 29),
    ]
    assert "over --fitcheck-max-skips=0" in done.text
    assert (pytester.path / "a.html").exists()
    pytester.makepyprojecttoml(f"[{table}]\nfitcheck_max_skips = true")
    assert "fitcheck_max_skips: 'True' is not a whole number" in run().text
