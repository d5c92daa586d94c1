import gzip
import io
import json
import tracemalloc

import openpyxl
import pytest
from datasets import ClassLabel, Dataset

from peft_loraxs.data.columns import DataOptions, Table
from peft_loraxs.data.labels import Labels

CLEAN = [{"text": "good, très good", "label": "pos"}, {"text": "NA", "label": "neg"}]


def read_table(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Table(DataOptions(**options), str(tmp_path / name)))


def build_workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, très good",pos\nNA,neg'),
        ("a.CSV", "\ufeffText;Label\r\n;\r\ngood, très good;pos\r\n\r\nNA;neg\r\n;\r\n"),
        ("a.csv", "sep=;\nMy reviews, 2026;;\n\nid; LABEL ;text;\n1;pos;good, très good;\n2;neg;NA;\n"),
        ("a.tsv", "sentence\tlabel\ngood, très good\tpos\nsentence\tlabel\nNA\tneg\n"),
        (
            "a.jsonl",
            '\ufeff{"Text": "good, très good", "label": "pos", "category": "x"}\r\n\r\n{"text": "NA", "LABEL": "neg"}',
        ),
        ("a.json", json.dumps(CLEAN, indent=2)),
        ("a.json.gz", gzip.compress(("\ufeff" + json.dumps(CLEAN)).encode())),
        ("a.csv.gz", gzip.compress('text,label\n"good, très good",pos\nNA,neg'.encode())),
        ("a.csv", ',review,label,label_text\n0,"good, très good",pos,Positive\n1,NA,neg,Negative'),
        ("a.csv", 'Unnamed: 0,review_id,review,label\n0,7,"good, très good",pos\n1,8,NA,neg'),
        ("a.xlsx", build_workbook([["Reviews"], [], ["Text", "Label"], ["good, très good", "pos"], [], ["NA", "neg"]])),
    ],
    ids=range(11),
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [row.values for row in read_table(tmp_path, name, content)] == CLEAN


def test_parquet_with_class_labels_and_a_dataset_directory(tmp_path):
    Dataset.from_list(CLEAN).cast_column("label", ClassLabel(names=["pos", "neg"])).to_parquet(
        tmp_path / "train.parquet"
    )
    for source in (tmp_path / "train.parquet", tmp_path):
        assert [row.values for row in Table(DataOptions(), str(source))] == CLEAN


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("text\nOne, two; three", {}, {"text": "One, two; three"}),
        ("Q,A\nq,a", {"prompt_column": "Q", "completion_column": "a"}, {"prompt": "q", "completion": "a"}),
        ("prompt,completion\nSay:, hi", {}, {"prompt": "Say:", "completion": " hi"}),
        ('prompt, completion\nSay:, "a, b"', {}, {"prompt": "Say:", "completion": "a, b"}),
        ("sentence2,idx,sentence1,label\nb,0,a,1", {}, {"text": "a", "text_pair": "b", "label": "1"}),
        ("Review,Stars\nfine,3", {"label_column": "Stars"}, {"text": "fine", "label": "3"}),
        (
            'messages\n"[{""role"": ""User"", ""content"": ""hi""}]"',
            {},
            {"messages": [{"role": "user", "content": "hi"}], "tools": None},
        ),
    ],
)
def test_the_task_follows_the_columns(tmp_path, content, options, expected):
    assert read_table(tmp_path, "a.csv", content, **options)[0].values == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "a,b\n1,2", r"has the columns \['a', 'b'\]"),
        ("a.csv", "text,label\none, two,1", "line 2, has more cells"),
        ("a.csv", "label,text\n1,one\n2,", "line 3, has no value for 'text'"),
        ("a.csv", "review,note,label\na,b,1", "not clear which.*`text_column="),
        ("a.csv", "word,kind\ncat,animal\ntext,label\ndog,animal", "header in row 3.*`header_row="),
        ("a.csv", 'text,label\n"it began,0\nplain,1\nit ended",0', "`quoting="),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": "maybe"}', "label"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
        ("a.xlsx", build_workbook([["text"], ["a"]], [["text"], ["b"]]), "sheets.*`dataset_config="),
        ("a.csv.gz", "text\na", "damaged"),
        ("a.pdf", "text\na", "is not one of"),
        ("a.csv", 'text,label\n"one,1\ntwo,0', "stray quotation mark"),
        ("a.csv", "sentence2,label\na,1", "has the columns"),
        ("a.csv", "text,Text\na,b", "two columns named 'text'"),
        ("a.csv", "text\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2, is not valid JSON"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"messages": ["hi"]}', "a `role` and a `content`"),
        ("a.parquet", "not parquet", "could not be read"),
        ("a.xlsx", "PK", "damaged"),
    ],
    ids=range(21),
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_table(tmp_path, name, content)


def read_labels(tmp_path, labels):
    return read_table(tmp_path, "a.csv", "text;label\n" + "\n".join(f"x;{label}" for label in labels))


@pytest.mark.parametrize(
    ("labels", "classes", "encoded"),
    [
        (["Pos", "neg", "pos ", "Pos"], ["neg", "Pos"], [1, 0, 1, 1]),
        (["é", "e\u0301", "é.", "ｂ", "b"], ["b", "é"], [1, 1, 1, 0, 0]),
        (["10", "2", "2.0", "-3"], ["-3", "2", "10"], [2, 1, 1, 0]),
        (["007", "7", "9" * 20, "9" * 19 + "8"], ["7", "9" * 19 + "8", "9" * 20, "007"], [3, 0, 2, 1]),
        (["0", "1", "2", "-1"], ["0", "1", "2"], [0, 1, 2, None]),
        (["yes", "no", "-1"], ["no", "yes"], [1, 0, None]),
        (["1", "-1"], ["-1", "1"], [1, 0]),
        (["['b', 'a']", "[]", '["c"]'], ["a", "b", "c"], [[1, 1, 0], [0, 0, 0], [0, 0, 1]]),
        (["3,5", "4", "0.25"], None, [3.5, 4, 0.25]),
    ],
)
def test_labels(tmp_path, labels, classes, encoded):
    matches = Labels.from_rows(rows := read_labels(tmp_path, labels), None)
    assert (matches.classes, list(map(matches.encode_label, rows))) == (classes, encoded)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1,234", "2"], "ambiguous"),
        ([*"0101", "N/A"], "among numbers"),
        (["0.5", "high"], "not a number"),
        ("aa", "1 distinct"),
        (["a", "b", ""], "line 4, has no value"),
        (["-1", "0", "1"], "`minus_one="),
        (["0.5", "4", "-1"], "`minus_one="),
        (["a", "b", "a|b"], "one class or several"),
    ],
)
def test_doubtful_labels_are_rejected(tmp_path, labels, message):
    with pytest.raises(ValueError, match=message):
        list(map(Labels.from_rows(rows := read_labels(tmp_path, labels)).encode_label, rows))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('"it began\t0\nplain\t1\nit ended"\t0', ['"it began', "plain", 'it ended"']),
        ('"Quoted," he said\t0\nplain\t1', ['"Quoted," he said', "plain"]),
        ('"a ""b"""\t0\n"two\nlines"\t1', ['a "b"', "two\nlines"]),
    ],
)
def test_quotation_marks_in_a_tsv(tmp_path, content, texts):
    assert [row.values["text"] for row in read_table(tmp_path, "a.tsv", f"text\tlabel\n{content}")] == texts


def test_a_datasets_classes_keep_their_order_and_its_unlabelled_rows_are_skipped(tmp_path):
    table = Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]})
    table.cast_column("label", ClassLabel(names=["wrong", "right", "unused"])).save_to_disk(tmp_path)
    rows = list(Table(DataOptions(), str(tmp_path)))
    labels = Labels.from_rows(rows)
    assert (labels.classes, list(map(labels.encode_label, rows))) == (["wrong", "right", "unused"], [1, None, 0])


def test_each_line_of_a_text_file_is_a_row(tmp_path):
    assert [row.values["text"] for row in read_table(tmp_path, "a.txt", "text\r\n\r\n a, b\n")] == ["text", " a, b"]


def test_tool_arguments_gain_no_keys_from_other_rows_of_a_parquet_file(tmp_path):
    arguments = [{"room": 4}, {"level": 0.5}]
    turns = [[{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": x}}]}] for x in arguments]
    Dataset.from_dict({"messages": turns}).to_parquet(tmp_path / "a.parquet")
    rows = Table(DataOptions(), str(tmp_path / "a.parquet"))
    assert [row.values["messages"][0]["tool_calls"][0]["function"]["arguments"] for row in rows] == arguments


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    rows = [{"text": f"{index} " + "word " * 100, "label": index % 2} for index in range(16_000)]
    forms = {
        "a.csv": "text,label\n" + "\n".join("{text},{label}".format(**row) for row in rows),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.json": json.dumps(rows),
    }
    (tmp_path / name).write_text(forms[name])
    table = Table(DataOptions(), str(tmp_path / name))
    tracemalloc.start()
    count, (_, peak) = sum(1 for _ in table), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < len(forms[name]) / 4
