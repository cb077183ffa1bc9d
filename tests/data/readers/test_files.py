"""A file as people save it gives the rows of a clean one, or a message with the file, the line and
the cause.
"""

import csv
import gzip
import io
import json
import random
import tracemalloc
import zipfile

import pytest

from tests.data.sample_rows import load_rows
from tinsmith.core.errors import UserError
from tinsmith.data.readers.scan import read_records
from tinsmith.data.sources import DataSource

PAIRS = [
    ("Café; 3, or 4?", "007"),
    ('Say "half"\n\nof 3', "1.50"),
    ("Sodium", "NA"),
    ("2 > 1?", "TRUE"),
]
DICTS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in DICTS)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def pairs(file, **keys):
    """Loads a file for RL, and returns each row's question and answer."""
    rows = load_rows(DataSource(source=file, **keys))
    assert all(row.extras.keys() == {"data_source", "reward_spec"} for row in rows)
    return [(row.prompt[0]["content"], row.extras["reward_spec"]["ground_truth"]) for row in rows]


def workbook():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return content.getvalue()


EQUIVALENT_FILES = {
    "clean.csv": table(),
    "clean.tsv": table(delimiter="\t"),
    "clean.jsonl": LINES,
    "clean.json": json.dumps(DICTS, indent=2),
    "clean.parquet": DICTS,
    "semicolons.csv": table(delimiter=";"),
    "bars.txt": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "commas.tsv": table(),
    "declared.csv": "sep=^\r\n" + table(delimiter="^"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "bom.csv": table().encode("utf-8-sig"),
    "utf-16.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16-unmarked.csv": table().encode("utf-16-be"),
    "cr.csv": table().replace("\n", "\r"),
    "header.csv": table(header=(" Question ", "ANSWER")),
    "reversed.csv": table([pair[::-1] for pair in PAIRS], ("answer", "prompt")),
    "blanks.csv": "\n,\n" + table([PAIRS[0], (), ("", ""), (" ",), *PAIRS[1:], ("", "", "")]),
    "trailing-columns.csv": table(
        [(*pair, "", "") for pair in PAIRS], ("question", "answer", "", "")
    ),
    "title.csv": "Question\nQuiz, week 3;\n\n" + table(delimiter=";"),
    "joined.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "lines.csv": LINES,
    "array.jsonl": json.dumps(DICTS),
    "indented.jsonl": "\n\n".join(json.dumps(row, indent=1) for row in DICTS),
    "powershell.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "capitals.jsonl": LINES.replace('"question"', '"Question"').replace('"answer"', '"Answer"'),
    "comma-in-title.csv": "Quiz 3, March 2026\n" + table(),
    "title-apart.csv": "Exported,2026-01-01\n\n" + table(),
    "markdown.txt": "| question | answer |\n|:--|---:|\n"
    + "".join(table([], ("", *pair, ""), delimiter="|") for pair in PAIRS),
    "wrapped.json": json.dumps({"about": {"data": [1]}, "data": DICTS, "version": 2}, indent=1),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_gives_the_rows_of_a_clean_file(save, name):
    assert pairs(save(name, EQUIVALENT_FILES[name])) == PAIRS


INVALID_FILES = {
    "shift-jis.csv": (
        table([("a", "b"), ("首都は", "東京")]).encode("sjis"),
        "line 3: the byte 0x8e .*encoding = ",
    ),
    "western.csv": (
        table().replace("\n", "\r").encode("cp1252"),
        "line 2: the byte 0xe9 is not UTF-8",
    ),
    "czech.csv": (
        table([("Město", "Přerov")]).encode("cp1250"),
        "line 2: the byte 0xec is not UTF-8",
    ),
    "late.jsonl": (
        LINES.encode() * 2000 + b'{"prompt": "\xe9"}',
        "line 8001: the byte 0xe9 is not UTF-8",
    ),
    "notes.txt": (
        "Tin is soft.\nIt melts, as lead does, at a low heat.\n",
        "looks like plain text.*JSON Lines",
    ),
    "run.toml": ('model = "m"\n[data]\ntrain = ["a", "b"]\n', "is a TOML file, not data"),
    "mixed.csv": (table().encode() + "é,1".encode("cp1252"), "line 8: the byte 0xe9 is not UTF-8"),
    "long-row.csv": (
        "prompt,answer\na,1\nb,1,000\n",
        "line 3: the header has 2 columns, but this row has 3",
    ),
    "overflow.csv": ("prompt,answer,,\nb,1,000,\n", "line 2: the header has 2 columns"),
    "short-row.csv": (
        'prompt,answer\n"a\nb",1\nc\n',
        "line 4: the header has 2 columns, but this row has 1",
    ),
    "open-quote.csv": (
        'prompt,answer\na,1\n"b,2\nc,3\n',
        "line 3: a quote that opens in this row never closes",
    ),
    "inner-quote.csv": (
        'prompt,answer\n"Hi" he said,1\n',
        "line 2: a quote that opens in this row closes before",
    ),
    "stray-quotes.tsv": (
        'prompt\tanswer\n"a\t1\nb is 5"\t2\n',
        "line 2: a quote joins the rows from here to line 3",
    ),
    "twice.csv": ("prompt,answer,Answer\na,1,2\n", "line 1: two columns are named 'answer'"),
    "row-above.csv": (
        "a,1\nprompt,answer\nb,2\n",
        "line 1: this looks like a row, but the header is on line 2",
    ),
    "no-header.csv": ("a,1\nb,2\n", "line 2: there is no 'prompt' or .* The columns are: 'a', '1'"),
    "no-answer.csv": ("prompt,answer\na,1\nb, \n", "line 3: 'answer' is empty"),
    "no-prompt.csv": ("prompt,answer\n,1\n", "line 2: 'prompt' is empty"),
    "lost-answer.jsonl": (LINES + '{"question": "a"}', "line 5: there is no 'answer' column"),
    "nan.jsonl": ('{"question": "a", "answer": NaN}', "line 1: 'answer' is empty"),
    "cut.jsonl": (LINES + '{"question": "a", "ans\n' + LINES, "line 5: not valid JSON"),
    "cut.json": (json.dumps(DICTS)[:-1], "line 1: the array that opens here never closes"),
    "comma.jsonl": (
        '\n{"question": "a",}',
        "line 2: not valid JSON: a comma follows the last item",
    ),
    "comment.json": ("// quiz\n" + LINES, "line 1: .* a comment"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' comes twice"),
    "strings.json": ('[\n"a"]', "line 2: a row should be a JSON object"),
    "columns.json": ('{"prompt": {"0": "a"}}', 'line 1: .*orient="records"'),
    "split.json": (
        '{"columns": ["prompt"], "index": [0], "data": [["a"]]}',
        'line 1: .*orient="records"',
    ),
    "half-emoji.jsonl": ('{"prompt": "a \\ud83d"}', "line 1: .* half of a character"),
    "fence.csv": ("```csv\n" + table() + "```\n", "line 1: this is a Markdown code fence"),
    "header-only.csv": ("prompt,answer\n", "has no rows"),
    "empty.jsonl": ("", "has no rows"),
    "quiz.xlsx": (workbook(), "is an Excel workbook"),
    "pointer.parquet": (
        "version https://git-lfs.github.com/spec/v1\noid sha256:ab\n",
        "is a Git LFS pointer",
    ),
    "page.csv": ("\n<!DOCTYPE html><title>Sign in</title>", "is a web page"),
    "cut.parquet": (b"PAR1" + bytes(50), "cannot be read as Parquet"),
    "cut.csv.gz": (gzip.compress(table().encode())[:-9], "cannot be read: Compressed file ended"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_names_the_file_the_line_and_the_cause(save, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=f"{name},? {message}"):
        pairs(save(name, content))


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("title.csv", ["line 5", "line 6", "line 9", "line 10"]),
        ("declared.csv", ["line 3", "line 4", "line 7", "line 8"]),
        ("clean.json", ["line 2", "line 6", "line 10", "line 14"]),
        ("wrapped.json", ["line 8", "line 12", "line 16", "line 20"]),
        ("powershell.jsonl", ["line 1", "line 2", "line 3", "line 4"]),
        ("clean.parquet", ["row 1", "row 2", "row 3", "row 4"]),
    ],
)
def test_an_origin_is_where_the_row_begins(save, name, places):
    file = save(name, EQUIVALENT_FILES[name])
    assert [row.origin for row in load_rows(DataSource(source=file))] == [
        f"{file}, {place}" for place in places
    ]


def test_a_title_is_skipped_with_a_warning(save, caplog):
    pairs(save("title.csv", EQUIVALENT_FILES["title.csv"]))
    assert "the header is on line 4, and the text above it is not read" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "word"), [("windows-1250", "Přerov"), ("cp1252", "Größe"), ("shift-jis", "東京")]
)
def test_a_source_names_its_encoding(save, encoding, word):
    expected = [(f"{word}?", word)]
    assert pairs(save("a.csv", table(expected).encode(encoding)), encoding=encoding) == expected
    line = json.dumps({"prompt": f"{word}?", "answer": word}, ensure_ascii=False)
    assert pairs(save("a.jsonl", line.encode(encoding)), encoding=encoding) == expected
    assert (
        pairs(save("marked.csv", table(expected).encode("utf-8-sig")), encoding=encoding)
        == expected
    )


def test_an_encoding_that_cannot_apply_is_refused(save):
    with pytest.raises(UserError, match="encoding: 'rot13' is not an encoding"):
        DataSource.parse({"source": "a.csv", "encoding": "rot13"})
    with pytest.raises(UserError, match="an encoding has no effect"):
        pairs(save("a.parquet", DICTS), encoding="gbk")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv"])
def test_a_row_over_the_limit_is_refused_without_being_read_into_memory(save, name):
    size = 24 * 2**20
    huge = "x" * size
    text = (
        f"prompt\na\n{huge}\n"
        if name == "a.csv"
        else f'{{"prompt": "a"}}\n\n{{"prompt": "{huge}"}}\n'
    )
    file = save(name, gzip.compress(text.encode(), 1) if name.endswith(".gz") else text)
    tracemalloc.start()
    try:
        with pytest.raises(
            UserError, match=r"line 3: this row is too large, at over 1 MB.*max_row_mb"
        ):
            pairs(file, max_row_mb=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 4


def test_the_limit_is_on_a_row_and_not_on_the_file(save):
    source_rows = [
        {"question": f"{number} " + "é\\" * 4000, "answer": number + 0.5} for number in range(150)
    ]
    expected = [(row["question"], str(row["answer"])) for row in source_rows]
    assert pairs(save("one-line.json", json.dumps(source_rows)), max_row_mb=1) == expected
    assert (
        pairs(
            save("wrapped.json", json.dumps({"v": 1, "data": source_rows, "n": 150})), max_row_mb=1
        )
        == expected
    )
    assert pairs(save("a.parquet", source_rows), max_row_mb=1) == expected
    huge = {"question": "x" * 2**21, "answer": 1.0}
    with pytest.raises(UserError, match="row 2: this row is too large"):
        pairs(save("b.parquet", [source_rows[0], huge, source_rows[1]]), max_row_mb=1)
    # This file is refused by its footer alone.
    with pytest.raises(UserError, match="a row from 1 to 2: this row is too large"):
        pairs(save("c.parquet", [source_rows[0], huge]), max_row_mb=1)


def test_a_field_beyond_the_csv_modules_default_limit_is_read(save):
    huge = [("word " * 100_000 + "?", "1")]
    assert pairs(save("huge.csv", table(huge))) == huge


def test_whatever_pythons_writer_saves_is_read_back(save):
    rng = random.Random(0)

    def text():
        return "".join(
            rng.choices([*"a,;|\t\"'\\ #é\n\u2028\x0c", "answer"], k=rng.randrange(8))
        ).join("xy")

    for separator in ",;|\t" * 25:
        rows = [(text(), text()) for _ in range(5)]
        # A cell with both tabs and line breaks may be refused as stray quotes.
        if separator == "\t":
            rows = [
                (question.replace("\t", " "), answer.replace("\t", " "))
                for question, answer in rows
            ]
        assert pairs(save("random.csv", table(rows, delimiter=separator))) == rows


def test_records_keep_columns_that_have_no_known_meaning(save):
    records = read_records(save("corpus.csv", ";Doc Title;Text\n0;Tin;A metal, soft\n"))
    assert [record.fields for record in records] == [
        {"column_1": "0", "doc_title": "Tin", "text": "A metal, soft"}
    ]
