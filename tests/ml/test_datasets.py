import csv
import dataclasses
import io
import json
import sys

import huggingface_hub
import pytest
import transformers

from pytest_fitcheck._core.errors import InvalidInput, Undecidable, Unsupported
from pytest_fitcheck._ml.datasets import decoding, duplicates, json_files
from pytest_fitcheck._ml.datasets.api import profile_dataset

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN_MODEL = "distilbert/distilgpt2"
ROWS = [
    {"instruction": "Name a café", "input": "", "output": 'Chez "Zoé", in\nParis'},
    {"instruction": "Add them", "input": "2; 3", "output": "5"},
    {"instruction": "Add them", "input": "2; 3", "output": "5"},
    {"instruction": "Say nothing", "input": "", "output": ""},
]
TURNS = [{"role": "user", "content": "abcd"}, {"role": "assistant", "content": "efghijkl"}]
SHARED = [{"from": "human", "value": "abcd"}, {"from": "gpt", "value": "efghijkl"}]


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.fixture
def profile(tmp_path):
    def profile(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return profile_dataset(tmp_path / name, **options)

    return profile


def assert_is_rows(found, file_format):
    assert json.loads(json.dumps(dataclasses.asdict(found))) == {
        "samples": 4,
        "format": "alpaca",
        "file_format": file_format,
        "avg_tokens": 13.0,
        "p95_tokens": 17,
        "max_tokens": 17,
        "empty": 1,
        "duplicates": 1,
        "quality": 0.5,
        "estimated": True,
        "token_source": "estimate: 4 bytes per token, 4 more per message",
        "notes": [],
    }


FILES = {
    "lines.jsonl": ("jsonl", jsonl(*ROWS)),
    "blank-lines.jsonl": ("jsonl", "\n" + jsonl(*ROWS).replace("\n", "\n \n")),
    "indented.jsonl": ("jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
    "capitals.JSONL": ("jsonl", jsonl(*ROWS).replace('"output"', '"Output"')),
    "lines.json": ("jsonl", jsonl(*ROWS)),
    "lines.txt": ("jsonl", jsonl(*ROWS)),
    "array.json": ("json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
    "array.jsonl": ("json", json.dumps(ROWS)),
    "wrapped.json": ("json", json.dumps({"version": 12.5, "data": ROWS, "tags": ["a"]})),
    "commas.csv": ("csv", table(ROWS)),
    "semicolons.csv": ("csv", "sep=;\n" + table(ROWS, ";") + ";;\n\n"),
    "title.csv": ("csv", "Our data, March\n\n" + table(ROWS, ";").replace("output", " OUTPUT")),
    "joined.csv": ("csv", table(ROWS[:2]) + table(ROWS[2:])),
    "tabs.tsv": ("tsv", table(ROWS, "\t")),
    "tabs.txt": ("tsv", table(ROWS, "\t")),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_profile(profile, name):
    file_format, text = FILES[name]
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"):
        for ending in ("\n", "\r\n", "\r"):
            assert_is_rows(profile(name, text.replace("\n", ending).encode(encoding)), file_format)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_late_in_a_large_file_decides_the_encoding(profile, encoding):
    plain = ("a" * 999 + "\n") * 3000
    found = profile("a.txt", (plain + "café" * 400).encode(encoding))
    assert found.samples == 3001
    assert found.max_tokens == 500  # "café" is 5 bytes of UTF-8


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "commas.csv"])
def test_a_final_ctrl_z_is_no_record(profile, name, encoding):
    file_format, text = FILES[name]
    assert_is_rows(profile(name, (text + "\x1a").encode(encoding)), file_format)


@pytest.mark.parametrize("shape", ["[%s, %s]", "%s\n%s\n"], ids=["array", "lines"])
def test_nan_is_an_empty_text(profile, shape):
    found = profile("a.json", shape % ('{"text": "abcd"}', '{"text": NaN}'))
    assert found.samples == 2
    assert found.empty == 1


@pytest.mark.parametrize(
    "content",
    [
        pytest.param('[{"text": "abcd\tefg"}, {"text": "a"}]', id="raw tab in an array"),
        pytest.param('{"text": "abcd\tefg"}\n{"text": "a"}\n', id="raw tab in a line"),
        pytest.param('[{"text": "abcd efg"}, {"text": "a"},]', id="trailing comma in an array"),
        pytest.param('{"data": [{"text": "abcd efg"}, {"text": "a"}],}', id="and in its wrapper"),
        pytest.param('{"text": "abcd efg"},\n{"text": "a"},\n', id="commas between records"),
    ],
)
def test_loosely_written_json_is_read(profile, content):
    found = profile("a.json", content)
    assert found.samples == 2
    assert found.max_tokens == 2


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("text\nabcd efg\nabcd\n", id="one column"),
        pytest.param("text\nab; defg\nab; d\n", id="one column with semicolons in it"),
        pytest.param("Our data, March\n\nid;text\n1;abcd efg\n2;abcd\n", id="title with a comma"),
        pytest.param("Reviews\nExported in March\nid,text\n1,abcd efg\n2,abcd\n", id="two titles"),
    ],
)
def test_a_table_whose_first_line_does_not_show_the_delimiter(profile, content):
    found = profile("a.csv", content)
    assert found.samples == 2
    assert found.max_tokens == 2


def test_json_may_be_cut_anywhere_between_reads(profile, monkeypatch):
    for chunk in range(1, 40):
        monkeypatch.setattr(json_files, "_CHUNK", chunk)
        assert_is_rows(profile("a.json", FILES["wrapped.json"][1]), "json")


def test_parquet(tmp_path, profile):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert_is_rows(profile_dataset(tmp_path / "a.parquet"), "parquet")
    with pytest.raises(InvalidInput, match="not a readable Parquet file"):
        profile("cut.parquet", (tmp_path / "a.parquet").read_bytes()[:-20])


def test_parquet_without_pyarrow_names_the_extra(profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(Unsupported, match=r"pytest-fitcheck\[parquet\]"):
        profile("a.parquet", b"PAR1")


@pytest.mark.parametrize(
    ("record", "expected", "tokens"),
    [
        ({"messages": TURNS}, "chat", 11),
        (TURNS, "chat", 11),
        ({"messages": [{"Role": "user", "Content": [{"text": "abcd"}]}]}, "chat", 5),
        ({"conversations": SHARED}, "sharegpt", 11),
        ({"conversations": SHARED, "system": "abcd"}, "sharegpt", 16),
        ({"prompt": "abcd", "completion": "efghijkl"}, "alpaca", 11),
        ({"instruction": "abcd", "output": "efgh", "history": [["abcd", "efgh"]]}, "alpaca", 20),
        ({"prompt": "abcd", "chosen": "a", "rejected": "efghijkl"}, "preference", 11),
        ({"prompt": "abcd", "chosen": TURNS, "rejected": TURNS}, "preference", 11),
        ({"prompt": TURNS[:1], "chosen": TURNS[1:], "rejected": TURNS[1:]}, "preference", 11),
        ({"chosen": "efghijkl", "rejected": "a"}, "preference", 2),
        ({"text": "efghijkl", "tags": ["a", "b"]}, "text", 2),
        ({"id": 1, "review": "efg ijkl"}, "text", 2),
    ],
)
def test_record_formats(profile, record, expected, tokens):
    files = {"a.jsonl": jsonl(record), "a.json": json.dumps([record])}
    if isinstance(record, dict):
        files["a.csv"] = table([record])
    for name, text in files.items():
        found = profile(name, text)
        assert found.samples == 1, name
        assert found.format == expected, name
        assert found.max_tokens == tokens, name


def test_plain_text_has_a_sample_per_line(profile):
    found = profile("a.txt", "\n\n".join("abcd" * size for size in range(1, 101)))
    assert found.samples == 100
    assert found.file_format == "text"
    assert found.avg_tokens == 50.5
    assert found.p95_tokens == 95
    assert found.max_tokens == 100


def test_a_trailing_delimiter_adds_no_field(profile):
    assert profile("a.csv", "id,review,\n1,efg ijkl,\n").max_tokens == 2


def test_text_field(profile):
    text = "Title,Body\nA b,efghijkl\n"
    assert profile("a.csv", text, text_field="BODY").max_tokens == 2
    with pytest.raises(InvalidInput, match="did you mean 'body'"):
        profile("a.csv", text, text_field="bdy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: the record has no 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}\n', "line 2: 'text' holds a list"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "line 1: two fields are named 'text'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.jsonl", '{"question": "a b", "answers": {"a": 1}}', "name it with text_field"),
        ("a.jsonl", jsonl({"input": "a", "output": "b"}, *ROWS), "line 2: .* has 'instruction'"),
        ("a.jsonl", jsonl({"instruction": "a b"}, *ROWS), "line 2: .*the first record lacks"),
        ("a.jsonl", "", "has no samples"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*the file ends early"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several arrays \(train, test\)"),
        ("a.csv", "title,body\na b,c d\n", "'title', 'body'.*name it with text_field"),
        ("a.csv", "No header here\nNor here\n", "name it with text_field"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: the header on line 1 has 2 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quote is out of place"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
        ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2: .*save the file as UTF-8"),
        ("a.txt", "Привет".encode("cp1251"), "line 1: .*save the file as UTF-8"),
        ("a.txt", "a long first line\nb\0\n", "line 2: there is a NUL"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "damaged or cut short"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.xml", "<a/>", "no known type"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(profile, name, content, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        profile(name, content)
    assert name in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(InvalidInput, match="does not exist"):
        profile_dataset(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a.txt", "a\n%s"), ("a.json", '[\n"%s"]'), ("a.jsonl", '"a"\n"%s"'), ("a.csv", "text\n%s")],
)
def test_a_huge_record_is_refused(profile, name, shape):
    with pytest.raises(InvalidInput, match="line 2: the record is over the limit of 8,000,000"):
        profile(name, shape % ("a" * (decoding.MAX_RECORD + 10)))


def test_duplicates_are_found_after_spilling(profile, monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK", 2)
    assert profile("a.txt", "\n".join(str(n % 3000) for n in range(7000))).duplicates == 4000


def test_the_chat_template_counts_and_nothing_is_truncated(profile):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL, model_max_length=4)
    expected = len(tokenizer.apply_chat_template(TURNS, return_dict=True)["input_ids"])
    for source in (CHAT_MODEL, tokenizer):
        found = profile("a.jsonl", jsonl({"conversations": SHARED}), tokenizer=source)
        assert found.max_tokens == expected
        assert not found.estimated
        assert found.token_source == f"tokenizer of {CHAT_MODEL}, with its chat template"
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(InvalidInput, match=r"line 1: .*roles must alternate"):
        profile("a.jsonl", jsonl({"messages": TURNS}), tokenizer=tokenizer)


def test_a_folder_without_a_template_counts_special_tokens(profile, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(PLAIN_MODEL)
    tokenizer.save_pretrained(tmp_path / "model")
    found = profile("a.jsonl", jsonl({"messages": TURNS}), tokenizer=tmp_path / "model")
    assert found.max_tokens == len(tokenizer.encode("abcd\n\nefghijkl"))
    with_bos = transformers.GPT2Tokenizer.from_pretrained(PLAIN_MODEL, add_bos_token=True)
    assert profile("a.txt", "Hello world", tokenizer=with_bos).max_tokens == 3


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bert", "t5", "qwen2", "resnet"])
def test_a_config_alone_is_no_tokenizer(profile, tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(Undecidable, match="has no tokenizer") as caught:
        profile("a.txt", "a", tokenizer=str(tmp_path))
    assert not caught.value.transient


def test_offline_mode_is_transient(profile, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Undecidable, match="offline mode is on") as caught:
        profile("a.txt", "a", tokenizer="nobody/not-cached")
    assert caught.value.transient


def test_one_line_with_a_list_is_one_record(profile):
    found = profile(
        "a.jsonl", json.dumps({"body": "word " * 400, "tags": ["a", "b"]}), text_field="body"
    )
    assert found.samples == 1
    assert found.max_tokens == 500
