import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit import BadSample
from sennit.data import LabelField, Loader, read
from sennit.data.io import text as text_io
from sennit.data.sources.formats import json_walk
from tests.helpers import refused

CLEAN = 'id,text,label\n007,"café, au lait",NA\n8,None,yes\n9,"two\nlines",no\n10,plain,yes\n'
ROWS = [
    {"id": "007", "text": "café, au lait", "label": "NA"},
    {"id": "8", "text": "None", "label": "yes"},
    {"id": "9", "text": "two\nlines", "label": "no"},
    {"id": "10", "text": "plain", "label": "yes"},
]


def table(delimiter=",", end="\n", extra=()):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL if end == "\r" else 0).writerows(
        [*row, *extra] for row in [ROWS[0], *map(dict.values, ROWS)]
    )
    return out.getvalue()


def rows_of(content, name="t.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(name, **options)


def outcomes(source):
    found = []
    for row in range(len(source)):
        try:
            found.append(source[row])
        except BadSample as bad:
            found.append((bad.findings[0].code, bad.findings[0].line))
    return found


SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": table(end="\r\n"),
    "cr": table(end="\r"),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "sep line": "sep=;\n" + table(";"),
    "title rows": "Product export,,\nMade on:,2024-01-01,\n\n" + CLEAN,
    "blank rows": CLEAN.replace("yes\n", "yes\n\n,,\n"),
    "trailing columns": table(extra=["", ""]),
    "spaces in the header": CLEAN.replace("id,text,label", "id ,text  ,label"),
    "header twice": CLEAN.replace("10,", "id,text,label\n10,"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(way):
    assert list(rows_of(SAVED[way])) == ROWS


LEGACY = [
    ("gbk", "这部电影很好看", "我不喜欢"),
    ("gbk", "這個商品非常好", "送貨太慢了"),
    ("big5", "這個商品非常好", "送貨太慢了"),
    ("euc_kr", "정말 좋은 상품입니다", "배송이 너무 느려요"),
    ("euc_jp", "とても良い商品でした", "配送が遅かったです"),
    ("cp932", "とても良い商品でした", "配送が遅かったです"),
    ("cp1250", "Czerwone buty męskie", "Przesyłka szła długo"),
    ("cp1251", "очень хороший фильм", "доставка была медленной"),
    ("cp1252", "It’s a “nice” shirt", "£20 only"),
    ("cp1253", "Πολύ καλό προϊόν", "Αργή παράδοση"),
    ("cp1254", "Çok güzel bir ürün", "Kargo yavaş geldi"),
    ("utf-16-le", "Очень хороший товар", "Доставка была медленной"),
]


@pytest.mark.parametrize("english_rows", [0, 500])
@pytest.mark.parametrize(("encoding", "first", "second"), LEGACY)
def test_legacy_encodings_are_read_also_among_english_rows(encoding, first, second, english_rows):
    texts = [first, second, *["a plain review of the product"] * english_rows]
    source = rows_of(("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts))).encode(encoding))
    assert [row["text"] for row in source] == texts
    assert [finding.code for finding in source.findings] == ["encoding-guessed"] * (encoding != "utf-16-le")


def test_an_unclear_encoding_names_the_setting():
    content = "id,label\n1,犬\n2,猫\n".encode("cp932")
    assert "`encoding`" in refused("encoding", lambda: len(rows_of(content))).fix
    assert rows_of(content, encoding="cp932")[0]["label"] == "犬"


def test_a_stray_byte_in_plain_text_costs_only_its_row():
    source = rows_of(b"id,text\n" + b"1,fine\n" * 300 + b"2,bro\x81ken\n")
    assert (len(source), source.bad_rows, outcomes(source)[-1]) == (301, [300], ("encoding", 302))


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Question:,Answer:\nWhat is red,A colour\n", [{"Question:": "What is red", "Answer:": "A colour"}]),
        ("text\nGood, and cheap\nBad, and late\n", [{"text": "Good, and cheap"}, {"text": "Bad, and late"}]),
        ("Export\nid, text\n1, good\n2, bad\n", [{"id": "1", "text": "good"}, {"id": "2", "text": "bad"}]),
    ],
)
def test_a_header_is_told_from_a_title(content, rows):
    assert list(rows_of(content)) == rows


def test_a_first_row_that_looks_like_data_is_named():
    content = "a.jpg,cat\nb.jpg,dog\nc.jpg,cat\n"
    assert [finding.code for finding in rows_of(content).findings] == ["header-doubtful"]
    named = rows_of(content, columns=["image", "label"])
    assert (len(named), named.findings) == (3, [])


def test_sentences_with_commas_in_a_text_file_are_no_table():
    lines = ["Great shoes, fast delivery.", "Too small, sent back.", "Not bad, not good."]
    assert [row["text"] for row in rows_of("\n".join(lines), "new.txt")] == lines
    assert rows_of("id, text\n1, good\n", "table.txt")[0] == {"id": "1", "text": "good"}


def test_label_spellings_and_header_case_make_no_difference():
    loader = Loader(rows_of("Text, LABEL \na,1.0\nb, 1 \nc,10\nd,2\n"), {"label": LabelField()}, 4)
    assert loader.fields["label"].names == ["1", "2", "10"]
    assert next(iter(loader))["labels"].tolist() == [0, 0, 2, 1]
    words = Loader([{"label": each} for each in (" Yes ", "yes", "yes", "NO")], {"label": LabelField()}, 4)
    assert next(iter(words))["labels"].tolist() == [1, 1, 1, 0]


def test_a_stray_quote_swallows_no_line():
    source = rows_of('text\tlabel\n"he said\t1\nplain\t0\nthe end"\t1\n"open\t0\nlast\t1\n', "t.tsv")
    assert [row["text"] for row in source] == ['"he said', "plain", 'the end"', '"open', "last"]


def test_bad_rows_keep_their_place():
    source = rows_of(b'a,b\n1,2\n1,2,3\n"x,y,z\n3,4\n\xc3\xa9\xc3\xa9,\xff\n5,6\n')
    assert outcomes(source) == [
        {"a": "1", "b": "2"},
        ("row-width", 3),
        ("row-quote", 4),
        {"a": "3", "b": "4"},
        ("encoding", 6),
        {"a": "5", "b": "6"},
    ]
    lines = rows_of('{"a": 1}\n\n{"a": \n[1]\n{"a": "two"}\n', "t.jsonl")
    assert outcomes(lines) == [{"a": 1}, ("json-syntax", 3), ("row-type", 4), {"a": "two"}]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    st.lists(
        st.lists(st.text('ab ,;"\né', min_size=1).filter(str.strip), min_size=3, max_size=3), min_size=1, max_size=6
    )
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["first", "second", "third"], *rows])
    assert [list(row.values()) for row in read(path)] == rows


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"info": {"v": 1}, "data": rows}])
def test_json_documents_are_walked_in_blocks(monkeypatch, indent, wrap):
    monkeypatch.setattr(json_walk, "_BLOCK", 50)
    rows = [{"n": 10**at, "text": 'a "quoted" ] } ' * at} for at in range(12)]
    source = rows_of(json.dumps(wrap(rows), indent=indent), "t.json")
    assert list(source) == rows
    assert source.place(3).line - source.place(2).line == (4 if indent else 1)


def test_a_broken_json_document_names_its_line():
    finding = refused("json-syntax", lambda: len(rows_of('[\n{"a": 1},\n{"a": 2}\n{"a": 3}\n]', "t.json")))
    assert (finding.file, finding.line) == ("t.json", 4)
    assert "key" in refused("json-layout", lambda: len(rows_of('{"x": [{"a": 1}], "y": [{"a": 2}]}', "t.json"))).fix
    assert read("t.json", key="y")[0] == {"a": 2}


def test_the_format_is_told_from_the_content():
    assert rows_of('{"a": 1}\n{"a": 2}\n', "lines.json")[1] == {"a": 2}
    assert rows_of("a\tb\n1\t2\n", "data.txt")[0] == {"a": "1", "b": "2"}
    refused("format-unknown", rows_of, "<!DOCTYPE html><html>", "page.csv")
    refused("source-empty", rows_of, "", "empty.csv")
    assert "page.csv" in refused("source-missing", read, "pgae.csv").fix


def test_input_past_the_limits_is_refused(monkeypatch):
    deep = '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}"
    assert outcomes(rows_of(f'{{"a": 1}}\n{deep}\n', "deep.jsonl"))[1] == ("limit-depth", 2)
    refused("limit-depth", lambda: len(rows_of(f"[{deep}]", "deep.json")))
    monkeypatch.setattr(text_io, "MAX_LINE", 1000)
    assert refused("limit-line", lambda: len(rows_of("a,b\n1," + "x" * 2000))).line == 2


def test_the_index_follows_the_file_and_survives_damage(cold_cache):
    assert len(rows_of("a,b\n1,2\n")) == 1
    assert len(rows_of("a,b\n1,2\n3,4\n")) == 2
    for file in cold_cache.glob("index/*/rows.arrow"):
        file.write_bytes(file.read_bytes().replace(b'"3"', b'"9"'))
    assert read("t.csv")[1] == {"a": "3", "b": "4"}
