"""Rows that could be taken for something else are read correctly, or rejected with their cause."""

import json

import pytest

from peft_loraxs.data.columns import DataOptions, Table
from peft_loraxs.data.labels import MULTIPLE, SINGLE, Labels

QUESTION = {"role": "user", "content": "q"}
REPLY = {"role": "assistant", "content": "a"}


def read_rows(rows, **options):
    return [row.values for row in Table(DataOptions(**options), rows)]


def read_classes(labels, problem_type=None, **options):
    rows = Table(DataOptions(), [{"text": "x", "label": label} for label in labels])
    return Labels.from_rows(rows, problem_type, min_classes=1, **options).classes


@pytest.mark.parametrize("problem_type", [None, MULTIPLE])
@pytest.mark.parametrize(
    "cell", ["a#b", "a/b", "a + b", "a b", "[a, b]", "{a,b}", "('a', 'b')", '{"choices": ["a"]}', "[0 1]"]
)
def test_a_cell_that_may_hold_several_labels_is_rejected(cell, problem_type):
    with pytest.raises(ValueError, match="JSON list"):
        read_classes(["a", "b", cell], problem_type)


def test_cells_that_are_not_ambiguous_are_read():
    assert read_classes(["['a' 'b c']", "['a']", "[]"]) == ["a", "b c"]
    assert read_classes(["C", "C#", "R&D", "[spam]", "not C"]) == ["[spam]", "C", "C#", "not C", "R&D"]
    assert read_classes(["a", "b", "a#b"], SINGLE) == ["a", "a#b", "b"]


def test_an_update_compares_a_cell_with_the_existing_classes():
    with pytest.raises(ValueError, match="one class or several"):
        read_classes(["a#b"], known_classes=["a", "b"])
    assert read_classes(["a#b"], known_classes=["a", "a#b"]) == ["a#b"]


@pytest.mark.parametrize("cell", [[0.2, 0.8], "[0.2, 0.8]", [1.5, 3.0]])
def test_a_list_of_fractions_is_no_list_of_classes(cell):
    with pytest.raises(ValueError, match="probabilities"):
        read_classes([cell])


@pytest.mark.parametrize("fields", [{"score": 0}, {"score": "0,1"}, {"relevance": -1}, {"is_relevant": False}])
def test_a_pair_with_a_low_score_is_rejected(fields):
    pair = {"query": "q", "document": "d"}
    assert read_rows([pair | {"score": 0.9}]) == [pair]
    with pytest.raises(ValueError, match=next(iter(fields))):
        read_rows([pair | fields])


@pytest.mark.parametrize("row", [{"messages": [QUESTION, REPLY]}, {"instruction": "q", "output": "a"}])
def test_a_negative_rating_is_never_a_good_example(row):
    assert read_rows([row | {"kto_tag": False}])[0]["rating"] is False
    with pytest.raises(ValueError, match="label_column='feedback'"):
        read_rows([row | {"feedback": "down"}])
    assert read_rows([row | {"feedback": "down"}], label_column="feedback")[0]["rating"] is False


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [REPLY, QUESTION, REPLY]},
        {"messages": [REPLY, QUESTION], "completion": [REPLY]},
        {"prompt": "q", "completion": [REPLY, QUESTION, REPLY]},
        {"prompt": [REPLY], "completion": [QUESTION, REPLY]},
        {"prompt": json.dumps([REPLY, QUESTION]), "completion": json.dumps([REPLY])},
    ],
)
def test_a_rated_response_keeps_its_entire_conversation(row):
    (values,) = read_rows([row | {"label": True}])
    assert (values["prompt"], values["completion"]) == ([REPLY, QUESTION], [REPLY])


def test_two_responses_after_different_conversations_are_rejected():
    with pytest.raises(ValueError, match="other messages before its `chosen`"):
        read_rows([{"chosen": [QUESTION, REPLY, QUESTION, REPLY], "rejected": [QUESTION, REPLY]}])
