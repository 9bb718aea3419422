"""The manual's examples run, and its reference is complete."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

import pytest_fitcheck
from pytest_fitcheck._core import fields
from pytest_fitcheck._core.hardware.catalogue import catalogue
from pytest_fitcheck._frontend.ci.lockfile import read_peaks
from pytest_fitcheck._frontend.plugin import options

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
REFERENCE = PAGES[ROOT / "docs" / "reference.md"]


def blocks(language):
    return [
        pytest.param(token.content, id=f"{path.stem}-{token.map[0] + 1}")
        for path, text in sorted(PAGES.items())
        for token in MarkdownIt().parse(text)
        if token.info == language
    ]


def registered():
    """The flags and ini names that the plugin gives to pytest."""
    flags, names = [], []

    class Parser:
        def getgroup(self, *args):
            return self

        def addoption(self, flag, **details):
            flags.append(flag)

        def addini(self, name, *args, **details):
            names.append(name)

    options.add_to(Parser())
    return flags, names


def missing(names, text=REFERENCE):
    return [name for name in names if not re.search(rf"`{re.escape(name)}[`=(]", text)]


@pytest.mark.parametrize("source", blocks("python"))
def test_a_python_example_runs(run, pytester, source):
    (pytester.mkdir("data") / "train.jsonl").write_text('{"text": "One sample."}\n')
    if "body=True" in source:  # with no card, it runs unchecked
        run(source=source).assert_outcomes(passed=1)
        return
    done = run("--fitcheck-fail-on=unknown", "--fitcheck-probe=simulate", source=source)
    assert done.ret == 0
    assert set(done.verdicts) <= ({"unsupported"} if "gpus=" in source else {"fits"})
    if "gpus=" in source:
        assert run("--fitcheck-plan", "--fitcheck-target=8xa100-80gb").verdicts == ["fits"]


@pytest.mark.parametrize("source", blocks("ini"))
def test_an_ini_example_is_accepted(run, pytester, source):
    pytester.makefile(".ini", pytest=source)
    run("--strict-config", source="def test_it(): pass").assert_outcomes(passed=1)


def test_the_commands_are_accepted(run):
    found = re.findall(r"(?:^|`)pytest (--fitcheck[^`\n]*)", "\n".join(PAGES.values()), re.M)
    assert len(found) > 5
    for command in {each for each in found if "-body" not in each}:  # test_examples.py runs it
        assert run(*command.split(), source="def test_it(): pass").ret == 0, command


@pytest.mark.parametrize("source", blocks("json"))
def test_the_lock_file_example_opens(tmp_path, source):
    (tmp_path / "lock").write_text(source)
    assert read_peaks(tmp_path / "lock")["measured"] == json.loads(source)["measured"]


@pytest.mark.parametrize("source", blocks("yaml"))
def test_a_yaml_example_parses(source):
    assert {"jobs", "patches"} & set(yaml.safe_load(source))


def test_every_option_is_in_the_reference_and_no_page_invents_one():
    flags, names = registered()
    assert missing(flags) == missing(n for n in names if options.flag(n) not in flags) == []
    assert set(re.findall(r"--fitcheck[a-z-]*[a-z]", "\n".join(PAGES.values()))) <= set(flags)


def test_every_field_and_value_is_in_the_reference():
    table = REFERENCE[: REFERENCE.index("## Fixtures")]
    names = [field.name for field in dataclasses.fields(pytest_fitcheck.Workload)]
    values = [*fields.PRECISIONS, *fields.TASKS, *fields.DEVICES]
    assert missing([*names, "params", *values], table) == []


def test_every_name_is_in_the_reference():
    members = [name for name in dir(pytest_fitcheck.Fit) if not name.startswith("_")]
    records = ("Attempt", "Decision", "Device", "Hardware", "ModelProfile")
    keys = [f.name for name in records for f in dataclasses.fields(getattr(pytest_fitcheck, name))]
    words = map(str, [*pytest_fitcheck.Verdict, *pytest_fitcheck.ErrorKind])
    fixtures = ["fit", "fit_hardware", "fit_watch"]
    assert (
        missing([*pytest_fitcheck.__all__, *members, *keys, *words, *fixtures, *catalogue()]) == []
    )


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.is_file(), (path.name, file)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in ("", *anchors), (path.name, file, anchor)
        assert path.parent == ROOT or f"(docs/{path.name})" in PAGES[ROOT / "README.md"]
