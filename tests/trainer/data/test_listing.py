import json
import math

import pytest

from dynsc import DynscError
from dynsc_trainer.data.listing import VideoEntry, list_footage


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(text.encode())


def test_sidecar_captions_are_found_under_any_supported_name(tmp_path):
    captions = {"a.txt": "\ufeffa cat\r\nruns\r\n", "b.mp4.txt": "b", "in/c.TXT": "c", "d.caption": "d"}
    write_files(
        tmp_path, dict.fromkeys(["a.mp4", "b.mp4", "in/C.MOV", "d.mkv", "e.mp4", "f.gif", "._a.mp4"], "")
    )
    write_files(tmp_path, captions | {"e.txt": " \n"})
    actual = {entry.path.name: entry.caption for entry in list_footage(str(tmp_path), "usual")}
    assert actual == {
        "a.mp4": "a cat runs",
        "b.mp4": "b",
        "C.MOV": "c",
        "d.mkv": "d",
        "e.mp4": "usual",
        "f.gif": "usual",
    }
    with pytest.raises(DynscError, match=r"2 of 6 videos .* no caption, such as .*e\.mp4"):
        list_footage(str(tmp_path), None)


def test_all_table_formats_give_the_same_entries(tmp_path):
    rows = [{"path": "in/a.mp4", "text": "a, b", "start": 75.5, "end": 3600, "source": "X"}]
    rows.append({"path": "b.mp4", "text": None})
    tables = {
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps(rows, indent=2),
        "wrapped.json": json.dumps({"name": "drives", "data": rows}),
        "fenced.csv": '```csv\nvideo,text,start,end,source\nin/a.mp4,"a, b",75.5,3600,x\nb.mp4\n```\n',
        "b.csv": "Drives\r\nVideo;Caption;Start;End;Source\r\nin\\a.mp4;a, b;75,5;1:00:00;x\r\n\r\nb.mp4;;;;",
        "metadata.csv": 'file_name,prompt,start,end,source\nin/a.mp4,"a, b",1:15.5,3.6E+03 s,x\nb.mp4\n',
    }
    write_files(tmp_path, tables)
    expected = [
        VideoEntry(tmp_path / "in/a.mp4", "a, b", 75.5, 3600, "x"),
        VideoEntry(tmp_path / "b.mp4", "c", 0, math.inf),
    ]
    for name in (*tables, "."):
        assert list_footage(str(tmp_path / name), "c") == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("video,description\na.mp4,a cat", "no column is named 'caption'"),
        ("video,caption\n,a cat", "line 2: the row names no video"),
        ("video;caption;start\na.mp4;a cat;1,234", "line 2: '1,234' is not a time"),
        ("video,caption,start\na.mp4,a cat,-3", "'-3' is not a time"),
        ("video,caption,start,end\na.mp4,a cat,10,5", "not after the start"),
        ("video,caption\n", "lists no videos"),
    ],
)
def test_invalid_table_error_names_its_cause(tmp_path, table, message):
    write_files(tmp_path, {"a.csv": table})
    with pytest.raises(DynscError, match=message):
        list_footage(str(tmp_path / "a.csv"), "usual")


def test_data_must_be_a_directory_or_a_table(tmp_path):
    write_files(tmp_path, {"a.mp4": ""})
    for data, message in (
        ("", "no data at"),
        (tmp_path / "b", "no data at"),
        (tmp_path / "a.mp4", "neither"),
    ):
        with pytest.raises(DynscError, match=message):
            list_footage(str(data), None)


@pytest.mark.parametrize(
    "files",
    [
        {"videos.txt": "in/b.mp4\r\n./in/a.mp4\r\n", "prompts.txt": "a dog\r\na cat\r\n\r\n"},
        {"videos.txt": "in\\a.mp4\n\nin/b.mp4", "prompt.txt": "a cat\n\na dog"},
        {"captions.json": json.dumps({"in/a.mp4": ["a cat"], "in/b.mp4": "a dog"})},
        {"in/captions.json": json.dumps({"a": {"caption": "a cat"}, "b": {"caption": "a dog"}})},
        {"in/metadata.csv": "file_name,text\na.mp4,a cat\nb.mp4,a dog"},
        {"dataset.json": '[{"media_path": "in/a.mp4", "caption": "a cat"}]', "in/b.txt": "a dog"},
        {"Captions.csv": "video,caption\nin/a.mp4,a cat\nin/b.mp4,outdated", "in/b.txt": "a dog"},
    ],
)
def test_directory_caption_files_are_used_before_the_default(tmp_path, monkeypatch, caplog, files):
    write_files(tmp_path, {"in/a.mp4": "", "in/b.mp4": ""} | files)
    monkeypatch.chdir(tmp_path)
    for data in (str(tmp_path), "."):
        captions = {entry.path.name: entry.caption for entry in list_footage(data, "default")}
        assert captions == {"a.mp4": "a cat", "b.mp4": "a dog"}
    assert not caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "a cat"}, r"2 lines and .*prompts\.txt has 1"),
        ({"videos.txt": "\na.mp4", "prompts.txt": "a cat\na dog"}, "line 1: no video"),
        ({"captions.json": '{"a.mp4": ["a cat", "a dog"]}'}, "item 1: 'caption' must be text"),
        ({"captions.json": '{"a.mp4": "a"}', "captions.csv": "video,text\na.mp4,b"}, "both have a caption"),
    ],
)
def test_ambiguous_caption_files_are_refused(tmp_path, files, message):
    write_files(tmp_path, {"a.mp4": ""} | files)
    with pytest.raises(DynscError, match=message):
        list_footage(str(tmp_path), "default")


@pytest.mark.parametrize("name", ["labels.csv", "dataset.csv"])
def test_unread_caption_file_is_named_when_the_default_is_used(tmp_path, caplog, name):
    write_files(tmp_path, {"a.mp4": "", "b.mp4": "", "b.txt": "a dog", name: "clip,label\na,a cat"})
    assert [entry.caption for entry in list_footage(str(tmp_path), "default")] == ["default", "a dog"]
    assert name in caplog.text and "b.txt" not in caplog.text


def test_equivalent_unicode_spellings_name_one_video_and_one_source(tmp_path):
    table = "video,caption,source\ncaf\u00e9.mp4,a cat,b\u00e9\nb.mp4,a dog,be\u0301"
    write_files(tmp_path, {"cafe\u0301.mp4": "", "b.mp4": "", "captions.csv": table})
    entries = list_footage(str(tmp_path), None)
    assert [entry.caption for entry in entries] == ["a dog", "a cat"]
    assert entries[0].source == entries[1].source != ""
