"""Users' text stays text in every format."""

import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import yaml
from markdown_it import MarkdownIt
from support import TINY_LLAMA, write_config

ODD = """<script>a|b "c" 'd' é *e* `f` [g](h) &amp; _i_"""


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.skipif(sys.platform == "win32", reason="the folder's name is not allowed there")
def test_every_format(run, pytester, monkeypatch):
    write_config(pytester.path / ODD, TINY_LLAMA)
    pytester.makeini(
        "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = 1"
    )
    summary = pytester.path / "summary"
    summary.write_text("an earlier step\n\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    source = f"""
import pytest
@pytest.mark.parametrize("model", [{ODD!r}])
@pytest.mark.fits(mode="train", batch_size=16)
def test_it(model, fit): pass
"""
    files = ("--fitcheck-report=r.md,r.html", "--fitcheck-patch=p.yaml", "--junitxml=j.xml")
    done = run(*files, "--fitcheck-memory=24MiB", source=source)
    nodeid = f"test_it.py::test_it[{ODD}]"

    def read(name):
        return (pytester.path / name).read_text(encoding="utf-8")

    assert done.case["nodeid"] == nodeid
    assert done.case["requested"]["model"] == ODD
    assert ODD in done.text
    assert yaml.safe_load(read("p.yaml"))["patches"][0]["nodeid"] == nodeid
    properties = {
        p.get("name"): p.get("value")
        for p in ElementTree.fromstring(read("j.xml")).iter("property")
    }
    assert properties["fitcheck_model"] == ODD
    assert properties["fitcheck_verdict"] == "healed"
    assert read("summary") == "an earlier step\n\n" + read("r.md")
    html, markdown = Page(read("r.html")), Page(MarkdownIt().enable("table").render(read("r.md")))
    for page in (html, markdown):
        assert {nodeid, f"model: {ODD}"} <= set(page.texts)
        assert not {"script", "em", "code", "link", "img"} & set(page.tags)
    assert html.tags.count("svg") == 2


@pytest.mark.parametrize("path", ["r.txt", "test_it.py/r.md"])
def test_a_bad_path_is_refused_before_the_run(run, path):
    done = run(f"--fitcheck-report={path}", source="def test_it(): pass")
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert "passed" not in done.text


def test_the_step_summary_is_appended_to_under_a_writer_that_holds_it_open(
    run, pytester, monkeypatch
):
    summary = pytester.path / "summary.md"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    with summary.open("a", buffering=1) as shell:
        shell.write("before\n")
        run(source="def test_it(): pass")
        shell.write("after\n")
    assert summary.read_text().startswith("before\n## fitcheck")
    assert summary.read_text().endswith("after\n")


@pytest.mark.parametrize(("report", "imported"), [("r.md", False), ("r.html", True)])
def test_jinja_is_imported_only_for_an_html_report(run, pytester, report, imported):
    pytester.makeconftest(
        "import sys\ndef pytest_unconfigure(): print('jinja2:', 'jinja2' in sys.modules)"
    )
    done = run(f"--fitcheck-report={report}", source="def test_it(): pass", fresh=True)
    assert f"jinja2: {imported}" in done.text
