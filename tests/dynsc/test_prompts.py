import csv
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dynsc_configs
from dynsc.errors import DynscError
from dynsc.prompts import Prompt, read_image, read_prompts
from dynsc.utils.tables import CAPTION, read_table

TEXTS = ["a cat, asleep", 'a "dog"; café']
RECORDS = [{"prompt": text} for text in TEXTS]
PIPE_TABLE = '| # | **Prompt** |\n|--:|:---|\n| 1 | a cat, asleep |\n| 2 | a "dog"; café |'


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(str(tmp_path / name))

    return write_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", '\ufeffa cat, asleep\r\n\r\n a  "dog"; café \r\n'),
        ("p", 'a cat, asleep\ra "dog"; café'),
        ("p.csv", 'prompt\n"a cat, asleep"\n"a ""dog""; café"\n'),
        ("p.csv", 'Prompt\na cat, asleep\na "dog"; café\n'),
        ("p.CSV", '\ufeffid, Caption \r\n1, "a cat,\r\nasleep" \r\n,\r\n2,a "dog"; café\r\n'),
        ("p.csv", 'sep=;\nMy prompts;;\n\n;TEXT;\n0;a cat, asleep;\n;TEXT;\n1;"a ""dog""; café";\n'),
        ("p.tsv", 'text\tprompt\nx\ta cat, asleep\ny\ta "dog"; café'),
        ("p.jsonl", '{"prompt": "a cat, asleep", "image": null}\n\n{"Text": "a \\"dog\\"; caf\\u00e9"}'),
        ("p.json", json.dumps(TEXTS)),
        ("p.json", "\n".join(map(json.dumps, RECORDS))),
        ("p.jsonl", json.dumps(RECORDS, indent=2)),
        ("p.json", json.dumps(RECORDS, indent=2)),
        ("p.json", json.dumps({"version": 2, "prompts": TEXTS})),
        ("p.json", json.dumps([{"prompt_en": text, "dimension": ["color", "scene"]} for text in TEXTS])),
        ("p.txt", 'id\tprompt\n1\ta cat, asleep\n2\ta "dog"; café'),
        ("p.csv", PIPE_TABLE),
        ("p.md", f"# Prompts\n\n{PIPE_TABLE}\n\nAsk for more."),
        ("p.md", '# Prompts\nTwo of them:\n\n1. a cat,\n   asleep\n2. a "dog"; café\n\n---\nAsk for more.'),
        ("p.md", '## Prompts\n\na cat, asleep\n\na "dog"; café'),
        ("p.csv", '```csv\nprompt\na cat, asleep\n```\nAnd:\n```csv\nprompt\na "dog"; café\n```'),
    ],
)
def test_prompt_file_formats_give_the_same_prompts(read_content, name, content):
    assert read_content(name, content) == [Prompt(text) for text in TEXTS]


@pytest.mark.parametrize(
    "template", ["```{}\n{}\n```\n", "Sure, here:\n\n~~~~{}\n{}\n~~~~ \n\nAnything else?"]
)
@pytest.mark.parametrize(
    ("language", "content"),
    [
        ("txt", "\n".join(TEXTS)),
        ("csv", "\n".join(["caption", *TEXTS])),
        ("json", json.dumps(RECORDS, indent=2)),
        ("jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("markdown", PIPE_TABLE),
    ],
)
def test_only_the_content_of_a_code_fence_is_read(read_content, template, language, content):
    for name, label in ((f"p.{language}", ""), (f"p.{language}", language), ("p.md", language)):
        assert read_content(name, template.format(label, content)) == [Prompt(text) for text in TEXTS]


def test_ignored_lines_are_counted_in_a_warning(read_content, caplog):
    assert read_content("p.txt", "a cat\n```\na dog\n```\n\na bird") == [Prompt("a dog")]
    assert read_content("p.md", "# Title\na cat\n- a dog") == [Prompt("a dog")]
    assert "2 line(s) outside code fences" in caplog.text and "1 line(s) outside list items" in caplog.text


def test_text_that_only_resembles_markup_is_kept(read_content):
    assert read_content("p.csv", 'prompt\n"a sign:\n```\nstop"') == [Prompt("a sign: ``` stop")]
    texts = ["text, on a wall", "#1 fan cheers", "- a dash | a bar"]
    assert read_content("p.txt", "\n".join(texts)) == [Prompt(text) for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", " \n", "no prompts"),
        ("p.csv", "", "no prompts"),
        ("p.txt", "café".encode("utf-16"), "save the file as UTF-8"),
        ("p.csv", "prompt\ncafé".encode("cp1252"), "save the file as UTF-8"),
        ("p.csv", "a cat\na dog", "line 1: no column is named 'prompt' or 'caption' or 'text'"),
        ("p.csv", "caption,text\na,b", "'caption' and 'text' could each be the prompt"),
        ("p.csv", "id,prompt\n1,a cat\n2,a dog, asleep", "line 3: more cells"),
        ("p.csv", 'id,prompt\n1,"a cat\n2,a dog', "line 2: .* close each quote"),
        ("p.csv", 'id,prompt\n1,"a\ncat"\n2,', "line 4: the prompt is empty"),
        ("p.csv", "prompt,image\na cat,gone.png", "line 2: there is no image .*gone.png"),
        ("p.jsonl", '{"prompt": "a"}\n{"promt": "b"}', "line 2: no column .* it has .'promt'"),
        ("p.jsonl", '{"prompt": ["a", "b"]}', "must be text"),
        ("p.jsonl", '"a cat"', "not an object"),
        ("p.jsonl", '{"prompt": "a"', "line 1: not JSON"),
        pytest.param("p.jsonl", "[" * 100_000, "nested too deeply", id="deep"),
        ("p.xlsx", "", "save it as csv"),
        ("p.json", "[]", "no prompts"),
        ("p.json", '[{"prompt": "a"}, {"prompt": " "}]', "item 2: the prompt is empty"),
        ("p.json", '[{"prompt": "a"}\n{"prompt": "b"}', "line 2: not JSON"),
        ("p.txt", "a cat".encode("utf-16-le"), "line 1: the text has a NUL"),
        ("p.json", '{"cats": ["a"], "dogs": ["b"]}', "expected a list"),
        ("p.txt", "a cat\na dog\n```", "line 3: the code fence is not closed"),
        ("p.csv", "prompt\n" + "a cat\n" * 30 + "```", "line 32: a code fence is not a prompt"),
        ("p.csv", "Here:\n```\nid,prompt\n1,\n```", "line 4: the prompt is empty"),
    ],
)
def test_invalid_prompt_file_error_names_the_cause(read_content, name, content, cause):
    with pytest.raises(DynscError, match=cause):
        read_content(name, content)


def test_image_paths_resolve_against_the_table_directory(read_content, tmp_path):
    image = tmp_path / "frames" / "a b.png"
    image.parent.mkdir()
    image.touch()
    content = f"Image Path,prompt\nframes/a b.png,a\nframes\\a b.png,b\n{image},c\n,d"
    assert [prompt.image for prompt in read_content("p.csv", content)] == [image, image, image, None]


CELL_TEXTS = st.text("ab ,;\t|\"'\\é\u2028", min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1), st.sampled_from(",;\t|"))
def test_tables_round_trip(tmp_path_factory, rows, separator):
    directory = tmp_path_factory.getbasetemp()
    records = [{"video": video, "caption": caption} for video, caption in rows]
    with (directory / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("video", "text"), *rows])
    (directory / "t.jsonl").write_text("\n".join(json.dumps(each, ensure_ascii=False) for each in records))
    for name, first in (("t.csv", 2), ("t.jsonl", 1)):
        table_rows = read_table(directory / name, {"video": (), "caption": CAPTION})
        assert list(table_rows) == [(f"line {number}", each) for number, each in enumerate(records, first)]


def test_table_rows_are_streamed(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"caption\n" + b"a cat\n" * 100_000 + b"\xff")
    assert next(read_table(tmp_path / "t.csv", {"caption": ()})) == ("line 2", {"caption": "a cat"})


def test_image_is_exif_rotated_and_center_cropped(tmp_path):
    upright = np.zeros((32, 96, 3), np.uint8)
    upright[:16, 24:72, 0] = upright[16:, 24:72, 2] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    pixels = read_image(tmp_path / "a.png", 16, 16)
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    assert (pixels[:4] == (255, 0, 0)).all() and (pixels[-4:] == (0, 0, 255)).all()


def test_undecodable_image_error_names_the_file(tmp_path):
    (tmp_path / "a.png").write_text("no")
    with pytest.raises(DynscError, match=r"can't use the image .*a\.png"):
        read_image(tmp_path / "a.png", 16, 16)


def test_suite_has_25_prompts_for_each_scenario():
    rows = read_table(dynsc_configs.resolve_path("builtin:dynsc-suite.csv", "prompts"), {"scenario": ()})
    counts = Counter(row.cells["scenario"] for row in rows)
    assert counts == dict.fromkeys(("animals", "pedestrians", "football", "driving"), 25)
    assert len(set(read_prompts("builtin:dynsc-suite.csv"))) == 100


def test_no_event_is_in_two_of_the_driving_lists():
    lists = [set(read_prompts(f"builtin:driving-{name}.txt")) for name in ("train", "select", "report")]
    assert list(map(len, lists)) == [220, 50, 100]
    events = [{prompt.text.partition(". ")[2] for prompt in prompts} for prompts in lists]
    assert len(set.union(*events)) == sum(map(len, events))
