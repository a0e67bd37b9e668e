import json
import random

import pytest

from stream_rl import Dataset
from stream_rl.config.loading import load_config
from stream_rl.data import text
from stream_rl.data.sources import load_run_data
from stream_rl.runtime.errors import InputError
from stream_rl.tools.corpus import index_of

RUSSIAN = "Сколько будет шесть на девять?"


def saved(tmp_path, question, encoding, name="a.csv"):
    (file := tmp_path / name).write_bytes(f'question,answer\n"{question}",54\n'.encode(encoding))
    return file


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1250", "Ile to jest sześć razy dziewięć?"),
        ("cp1250", "Kolik je šest krát devět? Příliš"),
        ("cp1251", RUSSIAN),
        ("cp1252", "It costs £5"),
        ("cp1252", "½ of 3 × 4"),
        ("cp1252", "Größe"),
        ("cp1252", "<meta charset=cp1251> é"),
        ("shift_jis", "六かける九はいくつですか"),
        ("gbk", "六乘以九等于多少"),
    ],
)
def test_a_code_page_is_refused_until_it_is_named(tmp_path, make_config, encoding, question):
    file = saved(tmp_path, question, encoding)
    with pytest.raises(InputError, match="a.csv, line 2: this is not utf-8 text.*name its encoding in data.encoding"):
        load_run_data(make_config(f"data.train={file}"))
    [([task], *_)], _, *_ = load_run_data(make_config(f"data.train={file}", f"data.encoding={encoding}"))
    assert json.loads(task)["question"] == question

    with pytest.raises(InputError, match='data.encoding.*encoding="cp1252"'):
        Dataset.load_data(file)
    assert Dataset.load_data(file, encoding=encoding)[0]["question"] == question


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_utf16_that_is_also_valid_utf8_is_refused_until_it_is_named(tmp_path, encoding, newline):
    (file := tmp_path / "a.csv").write_bytes(f"вопрос{newline}{RUSSIAN}{newline}".encode(encoding))
    with pytest.raises(InputError, match="this is not utf-8 text.*data.encoding"):
        Dataset.load_data(file)
    assert Dataset.load_data(file, encoding).get_data() == [{"вопрос": RUSSIAN}]


def test_a_nul_at_the_end_of_a_row_is_text(tmp_path):
    (file := tmp_path / "a.csv").write_bytes(b"question\nWhy?\0\nHow?\n")
    assert Dataset.load_data(file).get_data() == [{"question": "Why?\0"}, {"question": "How?"}]


def test_a_file_that_the_setting_does_not_cover_is_to_be_saved_again(tmp_path):
    (corpus := tmp_path / "passages.csv").write_bytes("text\nA café.\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 2: .* Save the file as UTF-8, since data.encoding does not apply"):
        index_of(corpus)
    (config := tmp_path / "run.yaml").write_bytes("# café\nrun: {name: a}\n".encode("cp1252"))
    with pytest.raises(InputError, match="run.yaml .* Save the file as UTF-8"):
        load_config(config)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_warning_and_outranks_the_setting(tmp_path, caplog, encoding):
    for setting in (None, "cp1250"):
        assert Dataset.load_data(saved(tmp_path, RUSSIAN, encoding), setting)[0]["question"] == RUSSIAN
    assert not caplog.messages


def test_valid_utf8_is_never_misread(tmp_path, caplog):
    rng = random.Random(0)
    odd = ["+AGEAYgBj- ~{abcd~}", "\x1b$B", "<meta charset=cp1251> é", "%PDF-1.4 é", "GIF89a", "a\x01\x02", "a\0b"]
    for question in [*odd, *(chr(rng.randrange(0xA1, 0xD7FF)) + "x" for _ in range(200))]:
        (file := tmp_path / "a.csv").write_bytes(f"q\n{question}".encode())
        assert Dataset.load_data(file).get_data() == [{"q": question}]
    assert not caplog.messages


@pytest.mark.parametrize("head_bytes", [2**10, 2**24])
def test_an_encoding_that_shows_only_late_in_the_file(tmp_path, monkeypatch, head_bytes):
    monkeypatch.setattr(text, "_HEAD_BYTES", head_bytes)
    content = "question\n" + f"{'Why? ' * 200}\n" * 300 + RUSSIAN
    (file := tmp_path / "a.csv").write_bytes(content.encode())
    assert Dataset.load_data(file)[-1]["question"] == RUSSIAN
    file.write_bytes(content.encode("cp1251"))
    with pytest.raises(InputError, match="line 302: this is not utf-8 text.*data.encoding"):
        Dataset.load_data(file)
    assert Dataset.load_data(file, "cp1251")[-1]["question"] == RUSSIAN


def test_one_setting_serves_a_code_page_and_utf8(tmp_path, make_config, caplog):
    other = RUSSIAN.upper()
    files = f"data.train={saved(tmp_path, RUSSIAN, 'koi8-r')}", f"data.val={saved(tmp_path, other, 'utf8', 'b.csv')}"
    [(train, *_)], val, *_ = load_run_data(make_config(*files, "data.encoding=koi8-r"))
    assert list(map(json.loads, train + val)) == [{"question": one, "answer": "54"} for one in (RUSSIAN, other)]
    assert not caplog.messages


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_a_bad_encoding_name(tmp_path, make_config, name):
    with pytest.raises(InputError, match=f"data.encoding must name a text encoding.*'{name}'"):
        make_config(f"data.encoding={name}")
    with pytest.raises(InputError, match=f"no text encoding '{name}'"):
        Dataset.load_data(saved(tmp_path, "a", "ascii"), name)


def test_a_byte_that_does_not_decode_is_placed(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_HEAD_BYTES", 16)
    (file := tmp_path / "a.csv").write_bytes("question\né\nb\nc\nd\ne\n".encode() + b"\xff\n")
    with pytest.raises(InputError, match="line 7: this is not utf-8 text"):
        Dataset.load_data(file)
