"""Data in the forms in which it is published."""

import bz2
import gzip
import json
import lzma

import pytest

from pytest_fitcheck import InvalidInput, profile_dataset

ROWS = [{"text": "word" * length} for length in range(1, 101)]
QUESTION = {"role": "user", "content": "What is it?"}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def zstd(data):
    import pyarrow

    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.fixture
def profile(tmp_path):
    def profile(rows):
        (tmp_path / "rows.jsonl").write_bytes(lines(rows))
        return profile_dataset(tmp_path / "rows.jsonl")

    return profile


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zst", zstd)],
)
def test_a_compressed_file_reads_as_its_content(tmp_path, profile, suffix, pack):
    path = tmp_path / f"train.jsonl.{suffix}"
    path.write_bytes(pack(lines(ROWS)))
    assert profile_dataset(path) == profile(ROWS)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InvalidInput, match="damaged or cut short"):
        profile_dataset(path)


def test_a_pattern_is_one_dataset_of_the_files_that_it_matches(tmp_path, profile):
    (folder := tmp_path / "[data]").mkdir()
    for name, rows in {"train-0": ROWS[:60], "train-1": ROWS[60:], "test-0": ROWS[:9]}.items():
        (folder / f"{name}.jsonl").write_bytes(lines(rows))
    assert profile_dataset(folder / "train-*.jsonl") == profile(ROWS)


def test_a_folder_of_shards_is_one_dataset(tmp_path, profile):
    folder = tmp_path / "data"
    (folder / "more").mkdir(parents=True)
    (folder / "0.jsonl").write_bytes(lines(ROWS[:60]))
    (folder / "more" / "1.jsonl.gz").write_bytes(gzip.compress(lines(ROWS[50:])))
    (folder / "README.md").write_text("Not data")
    (folder / "dataset_info.json").write_text("{}")
    assert profile_dataset(folder) == profile(ROWS[:60] + ROWS[50:])


def test_tokenized_rows_count_by_their_ids(profile):
    found = profile([{"input_ids": [31000] * n, "labels": [-100] * n} for n in range(1, 101)])
    assert (found.format, found.p95_tokens, found.estimated) == ("tokenized", 95, False)
    assert profile([{"input_ids": [5] * 10, "labels": [3] * 900}]).max_tokens == 900


@pytest.mark.parametrize(
    "more",
    [{"reasoning_content": "x" * 4000}, {"tool_calls": [{"name": "f", "arguments": "x" * 4000}]}],
)
def test_reasoning_and_tool_calls_count(profile, more):
    found = profile([{"messages": [QUESTION, {"role": "assistant", "content": "A cat.", **more}]}])
    assert 1000 < found.max_tokens < 1040


def test_images_are_noted(profile):
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    rows = [{"messages": [{"role": "user", "content": parts}]}, {"messages": [QUESTION]}]
    found = profile([*rows, {"messages": [QUESTION], "images": ["1.png"]}])
    assert found.notes == ["lengths leave out the images in 2 of 3 rows"]
