import json
import logging
import pickle

import pytest

from sennit.errors import Finding, Place, SennitError, first_line, log, quote, redacted

SIGNED = "https://ann:hunter2@host/a.csv?X-Amz-Signature=s3cr3t"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SIGNED, "https://***@host/a.csv?***"),
        (f"{SIGNED}:12: is bad.", "https://***@host/a.csv?***:12: is bad."),
        (
            f"url='{SIGNED}', and (\"{SIGNED}\").",
            "url='https://***@host/a.csv?***', and (\"https://***@host/a.csv?***\").",
        ),
        ("https://ghp_token@host:8/a@2x.png", "https://***@host:8/a@2x.png"),
        ("ftp://ann@mail.org:p@ss@host/a", "ftp://***@host/a"),
        ("s3://KEY:with/slash+é#?@bucket/a", "s3://***@bucket/a"),
        ("http://ann:1234@host/a", "http://***@host/a"),
        ("/home/http:/ann:pw@host/a", "/home/http:/***@host/a"),
        ("https://host/my file.jpg?a=UTF-8''x&sig=1%2F2=", "https://host/my file.jpg?***"),
        ("https://host/a.jpg?baretoken is gone", "https://host/a.jpg?*** is gone"),
        ("{path: https://host/a?sig=1}", "{path: https://host/a?***}"),
        ("img/1.jpg?token=abc", "img/1.jpg?***"),
    ],
)
def test_secrets_are_hidden(text, expected):
    assert redacted(text) == expected
    assert redacted(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8000/a@2x.png",
        "http://[::1]:80/a@b",
        "s3://bucket/part-?.tar",
        'did you mean "https://host/a"? Write to ann@mail.org, or set a=1.',
        "C:/me@work/a.csv",
    ],
)
def test_other_text_is_left_alone(text):
    assert redacted(text) == text


def test_errors_quotes_and_the_log_hold_no_secret(caplog):
    error = SennitError("code", f"{SIGNED} is bad.", f"mend {SIGNED}.", Place(SIGNED, 3))
    with caplog.at_level(logging.INFO, "sennit"):
        log.info("Reading %s", SIGNED)
    cut_in_the_password = quote([SIGNED], 20)
    shown = [repr(error), repr(pickle.loads(pickle.dumps(error)).findings), caplog.text, cut_in_the_password]
    for text in shown:
        assert "https://***@" in text
        assert "hunt" not in text
        assert "s3cr3t" not in text


@pytest.mark.parametrize("value", ["é\n", 1.5, None, True, {"a": [1, (2, {})], 3: "b"}, [], float("nan")])
def test_a_short_value_is_quoted_as_json(value):
    assert quote(value) == json.dumps(value, ensure_ascii=False)


def test_only_the_start_of_a_value_is_read():
    class Unprintable:
        def __str__(self):
            raise AssertionError

    endless = []
    endless.append(endless)
    assert quote(["x" * 10**6, Unprintable()], 10) == '["xxxxxxx…'
    assert quote(endless, 5) == "[[[[…"


@pytest.mark.parametrize("cell", ["A" * 10**6, "a word " * 10**5, "line\n" * 10**5, "://a:" * 10**3 + "@?"])
def test_a_message_never_holds_a_whole_cell(cell):
    finding = Finding("code", "error", f"the cell {cell} is wrong.", f"remove {cell}.")
    assert finding.message.startswith("the cell ")
    assert finding.message.endswith(" is wrong.")
    assert max(len(finding.message), len(finding.fix), len(first_line(ValueError(cell)))) <= 400
