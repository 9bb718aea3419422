from pytest_fitcheck._frontend.report.terminal import watch_summary

MANY = """
import pytest

@pytest.mark.parametrize("need", [f"{n + 1}MiB" for n in range(500)])
@pytest.mark.fits(params={"memory": "need"})
def test_with_a_name_that_is_rather_too_long_to_fit_into_a_narrow_table_é(need): pass
"""


def summary(done):
    return done.out[done.out.index("= fitcheck =") :].splitlines()[1:-1]


def test_500_cases_stay_short_and_narrow_in_an_ascii_locale(run, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = run("--fitcheck-memory=300MiB", "--color=no", source=MANY, fresh=True)
    done.assert_outcomes(passed=300, skipped=200)
    lines = summary(done)
    assert len(lines) < 260
    assert max(map(len, lines)) <= 84  # the escape of the accent takes a few columns
    assert "500 cases: 300 fits, 200 too_big" in lines
    assert "460 cases not listed; -v lists all" in lines


def test_verbose_lists_every_case(run):
    lines = summary(run("-v", "--fitcheck-memory=300MiB", source=MANY))
    assert sum(line.endswith("declared") for line in lines) == 500
    assert max(map(len, lines)) <= 80


def test_the_header_shows_the_hardware(run):
    source = "def test_it(fit_hardware): assert fit_hardware.ram_bytes > 0"
    done = run(source=source)
    done.assert_outcomes(passed=1)
    done.result.stdout.fnmatch_lines(["*CPU, * core*, RAM * free), bf16 *", "*torch *, peft *"])
    assert done.report["hardware"]["versions"]["torch"]


def test_only_an_alerts_level_colours_a_line():
    alert = {"layer": "0", "step": 1, "level": "critical", "message": "NaN"}
    counts = {"checks": 1, "runs": 1, "errors": 0, "total_seconds": 0, "mean_seconds": 0}
    hook = {"name": "warning signs", "last_step": 1, **counts}
    watched = {"alerts": [alert], "alert_count": 1, "hooks": [hook], "stats": [], "gradients": []}
    lines = watch_summary({"test_it": watched}, 200, everything=True)
    assert [colour for _, colour in lines] == ["bold", "red", None]
