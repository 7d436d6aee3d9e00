"""Data files as people save them, past the limits, and damaged at random."""

import datetime
import io
import json
import random
import re
import zipfile
from pathlib import Path

import openpyxl
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from damage import PIECES, damaged

from rltrain import InputError
from rltrain.data.columns import ColumnKeys
from rltrain.data.prompts import Prompt, tokenize_prompt
from rltrain.data.rows import read_rows
from rltrain.data.tasks import to_tasks

CLEAN = [("Un café crème à 3 €, et après?", "7"), ('Say "hi";\nthen stop', "2.5"), ("Half of 14?", "007")]
CSV = 'question,answer\n"Un café crème à 3 €, et après?",7\n"Say ""hi"";\nthen stop",2.5\nHalf of 14?,007\n'
OBJECTS = [{"question": question, "answer": answer} for question, answer in CLEAN]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
CHAT = [{"role": "system", "content": "it's so"}, {"role": "user", "content": "a\nb"}]


def separated(by):
    return re.sub(r",(?=answer|\d)", by, CSV)


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def tasks(name, split="train", prompt=None, answer=None):
    return to_tasks(read_rows(name, split, None, ColumnKeys(prompt, answer)), prompt, answer)


def read(name, **settings):
    return [(task.messages[-1]["content"], task.answer) for task in tasks(name, **settings)]


def workbook(formats=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, form in dict(formats).items():
            sheet[cell].number_format = form
    book.save(file)
    return file.getvalue()


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


VARIANTS = {
    "semicolons.csv": separated(";"),
    "tabs.csv": separated("\t"),
    "bars.csv": separated("|"),
    "spaced.csv": separated(", "),
    "commas.tsv": CSV,
    "sep_line.csv": "sep=;\n" + separated(";"),
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": CSV.replace("\n", "\r"),
    "marked.csv": CSV.encode("utf-8-sig"),
    "unicode_text.tsv": separated("\t").encode("utf-16"),
    "blank_rows.csv": "\n" + CSV.replace("7\n", "7\n,\n \n"),
    "title.csv": "Question\n" + CSV,
    "padded_title.csv": "My quiz;\n;\n" + separated(";"),
    "details.csv": "Prompt,v2\nSaved,today\n\n" + CSV,
    "groups.csv": "In,Out\n" + CSV,
    "capitals.csv": CSV.replace("question,answer", "QUESTION ,Answer"),
    "unnamed_columns.csv": re.sub(r"(answer|\d)\n", r"\1,,\n", CSV),
    "index.csv": pandas.DataFrame(OBJECTS).to_csv(),
    "joined.csv": CSV.replace("Half", "question,answer\nHalf"),
    "padded_answers.csv": CSV.replace(",7", ", 7 "),
    "powershell.jsonl": JSONL.replace("}\n", "}\r\n").encode("utf-16"),
    "joined.jsonl": "\ufeff" + JSONL.replace("}\n{", "}\n\n\ufeff{"),
    "capitals.jsonl": JSONL.replace("question", "Question"),
    "same_twice.jsonl": JSONL.replace('"7"', '"7", "answer": "7"'),
    "list.jsonl": json.dumps(OBJECTS, indent=1),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 2, "data": OBJECTS}, indent=1),
    "categories.parquet": pandas.DataFrame(OBJECTS).astype("category").to_parquet(),
    "title.xlsx": workbook(
        {"C7": "000"},
        Notes=[["Read me"]],
        Quiz=[
            ["My quiz"],
            [],
            [None, "Question", "Answer"],
            [None, CLEAN[0][0], 7.0],
            [None, CLEAN[1][0], 2.5],
            [],
            [None, CLEAN[2][0], 7, "a note beside the table"],
        ],
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_tasks(name, caplog):
    assert read(saved(name, VARIANTS[name])) == CLEAN
    assert ("is read as cp1252. That is a guess" in caplog.text) == (name == "windows.CSV")


@pytest.mark.parametrize(
    ("text", "encoding"), [("Сколько будет два плюс два?", "cp1251"), ("二加二等于几?请回答这个问题", "gbk")]
)
def test_other_scripts_are_read_in_their_windows_encoding(text, encoding):
    assert read(saved("a.csv", f"prompt,answer\n{text},4\n".encode(encoding))) == [(text, "4")]


def test_utf8_is_read_as_such_wherever_its_first_accent_is(caplog):
    prompts = ["a ~{b~} +AGE- charset=latin-1" + "c" * 2**22, "é"]
    assert read(saved("a.csv", "\n".join(["prompt", *prompts]))) == [(prompt, None) for prompt in prompts]
    assert not caplog.text


def test_a_prompts_own_spaces_and_tables_are_not_taken_for_the_files():
    prompts = ["    return x", "Fill in:\n\n| question | answer |\nquestion;answer"]
    content = f'level,prompt\n1,{prompts[0]}\n2,"{prompts[1]}"\n'
    assert read(saved("a.csv", content)) == [(prompt, None) for prompt in prompts]


def test_named_columns_find_the_header_in_any_case_and_rows_keep_the_sheets_numbers():
    name = saved("a.csv", 'Quiz, 2nd term\n\nText;Gold\n"a\nb";1\n\nc;2\n')
    assert read(name, prompt="text", answer="gold") == [("a\nb", "1"), ("c", "2")]
    assert [row.place for row in read_rows(name, "train", None, ColumnKeys("text"))] == ["a.csv row 4", "a.csv row 6"]


def test_excel_cells_become_the_text_that_a_csv_file_would_hold():
    answers = {0.1 + 0.2: "0.3", 1e-7: "0.0000001", 12e9: "12000000000", True: "TRUE", 0.125: "12.5%"}
    rows = [["prompt", "answer", "day"], *(["?", answer, datetime.date(2026, 1, 31)] for answer in answers)]
    found = tasks(saved("a.xlsx", workbook({"B6": "0.0%"}, A=rows)))
    assert [task.answer for task in found] == list(answers.values()) and found[0].row["day"] == "2026-01-31"


def test_the_split_chooses_among_sheets():
    name = saved("a.xlsx", workbook(Train=[["prompt"], ["a"]], Hard=[["prompt"], ["b"]]))
    assert (read(name), read(name, split="Hard")) == ([("a", None)], [("b", None)])
    with pytest.raises(InputError, match=r"has the sheets Train, Hard\. Set `split`"):
        read(name, split="test")


def test_messages_that_pandas_wrote_to_a_table_are_still_messages():
    frame = pandas.DataFrame({"prompt": [CHAT]})
    for written in (frame, pandas.read_parquet(io.BytesIO(frame.to_parquet()))):
        assert tasks(saved("a.csv", written.to_csv()))[0].messages == CHAT


def zip_bomb():
    with zipfile.ZipFile(file := io.BytesIO(workbook(A=[["prompt"], ["a"]])), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet9.xml", b" " * 2**25)
    return file.getvalue()


REFUSED = [
    ("a.csv", "prompt;answer\na;1\nb;1,250\n", 'a.csv row 3: the comma in the answer "1,250" may be a decimal mark'),
    ("a.csv", "prompt,answer\na,#DIV/0!\n", 'row 2: column "answer" holds the error #DIV/0!'),
    ("a.csv", "prompt,answer\na,1\nTotal,1\n\n", "row 3: the last row holds totals"),
    ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', 'row 3: a cell begins with " and does not end'),
    ("a.csv", "prompt,answer,note\na,b,1,\n", "row 2: 4 cells under 3 headings. Put quotes"),
    ("a.csv", "text,label\na,question\nb,remark\n", 'no prompt among the columns "text", "label"'),
    ("a.csv", "prompt,Answer,ANSWER\na,1,2\n", 'both "Answer" and "ANSWER" could be meant'),
    ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'cut o\"\n", "row 2: .* list of messages"),
    ("a.csv", b"prompt\n" + b"a" * 2**22 + b"\ncaf\xe9\n", "not text in one encoding, near .*caf"),
    ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "prompt": "b"}', 'row 2: "prompt" is given twice'),
    ("a.json", '[{"prompt": "a"}, {"prompt": "a", "x": {"y": 1, "y": 2}}]', 'row 2: "y" is given twice'),
    ("a.json", '[\n{"prompt": "a"},\n// b\n]', "line 3 is not valid JSON .* near .*// b"),
    ("a.jsonl", '{"prompt": "a", "answer": ' + "9" * 5000 + "}", "row 1: a number has too many digits"),
    ("a.jsonl", '{"prompt": "a", "x": ' + "[" * 65 + "]" * 65 + "}", "row 1: it is nested more than 64 deep"),
    ("a.jsonl", '{"prompt": ' + "[" * 10**6, "row 1: it is nested more than 64 deep"),
    ("a.json", "[" * 10**6, "nested more than 64 deep"),
    ("a.parquet", parquet(pa.Table.from_pylist(OBJECTS))[:-20], "as parquet: .* get it again"),
    ("a.parquet", parquet(pa.table([["a"], ["b"]], ["prompt", "prompt"])), 'two columns called "prompt"'),
    ("a.xlsx", workbook(A=[["prompt", "answer"], ["?", datetime.date(2026, 1, 2)]]), "row 2: Excel has made a date"),
    ("a.xlsx", workbook({"B2": "# ?/?"}, A=[["prompt", "answer"], ["?", 1 / 3]]), "row 2: Excel has made a decimal"),
    ("a.xlsx", workbook(A=[["prompt", "answer"], ["?", "=1+1"]]), 'row 2: column "answer" is empty'),
    ("a.xlsx", zip_bomb(), r"unpacks to 33,5.* over its limit"),
    ("a.xlsx", CSV, "as an Excel workbook"),
    ("a.xls", "", r"should end in .*\.xlsx"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[message for _, _, message in REFUSED])
def test_what_is_ambiguous_or_past_a_limit_is_refused_by_name(name, content, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(saved(name, content))
    assert name in str(refusal.value) and len(str(refusal.value)) < 400


@pytest.mark.parametrize(
    ("limit", "name", "content", "message"),
    [
        ("blocks.MAX_ROW_SIZE", "a.jsonl", JSONL + " " * 200, "row 4: it is over the limit of 100"),
        ("csv_files.MAX_ROW_SIZE", "a.csv", CSV + '"' + "a\n" * 200, "row 5: a cell is over the limit of 100"),
        ("json_files.MAX_DOCUMENT_BYTES", "a.json", json.dumps(OBJECTS), "more than 100 bytes. Save it as JSONL"),
        ("parquet.MAX_ROWS", "a.parquet", parquet(pa.table({"prompt": ["a"] * 101})), "101 rows, over the limit"),
        ("parquet.MAX_ROW_SIZE", "a.parquet", parquet(pa.table({"prompt": ["a", "b" * 2**21]})), "row 2: it is over"),
    ],
    ids=lambda value: value if isinstance(value, str) and "MAX" in value else "",
)
def test_each_limit_on_size_is_enforced(monkeypatch, limit, name, content, message):
    monkeypatch.setattr(f"rltrain.data.formats.{limit}", 100)
    with pytest.raises(InputError, match=message):
        read(saved(name, content))


def test_a_huge_prompt_never_reaches_the_tokenizer():
    [task] = tasks(saved("a.csv", "prompt\n" + "a" * (2**23 + 1)))
    with pytest.raises(InputError, match=r"a\.csv row 2: .*8,388,609 characters are over the limit"):
        tokenize_prompt(0, Prompt("a.csv row 2", task, task.messages), encode=pytest.fail)


PIECES += [b"prompt", b'"images"', b"<image>", b'"role"', b"9" * 30]


def damaged_inside(content, draw):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        chosen = draw.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), draw) if name == chosen else old.read(name))
    return file.getvalue()


NESTED = [{"prompt": CHAT, "reward_model": {"ground_truth": "1"}, "data_source": "a", "images": []}] * 2
SEEDS = {
    "a.csv": (400, (CSV + f'"{CHAT}",1\n').encode()),
    "a.jsonl": (400, "\n".join(map(json.dumps, NESTED)).encode()),
    "a.json": (400, json.dumps(NESTED, indent=1).encode()),
    "a.parquet": (300, parquet(pa.Table.from_pylist(NESTED), compression="none")),
    "a.xlsx": (60, VARIANTS["title.xlsx"]),
}


@pytest.mark.parametrize("name", SEEDS)
def test_a_file_damaged_at_random_is_read_or_refused_by_name(name):
    (count, content), draw, outcomes = SEEDS[name], random.Random(name), set()
    for _ in range(count):
        damage = damaged_inside if name == "a.xlsx" and draw.random() < 0.8 else damaged
        try:
            outcomes.add(bool(tasks(saved(name, damage(content, draw)))))
        except InputError as error:
            assert name in str(error)
            outcomes.add(False)
    assert outcomes == {True, False}
