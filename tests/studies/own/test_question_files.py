import json
import re
from dataclasses import dataclass

import pytest

from selfcorrect.common.errors import InputError
from selfcorrect.studies.own.decisions import Decisions
from selfcorrect.tasks.choices import LETTERS
from selfcorrect.tasks.data import DataSource
from selfcorrect.tasks.questions.files import read_questions
from tests.support.harness import choosing, conditions, write_lines
from tests.support.tables import FORMATS, save, workbook, write

WORDS = ["cat", "dog", "owl"]


def read(path):
    return read_questions(path, "own")[0]


def listing(path, choices, answers, key="answer"):
    return save(path, [["question", "choices", key], *([f"Q{at}", choices, each] for at, each in enumerate(answers))])


@dataclass(frozen=True)
class First:
    def __call__(self, request):
        return choosing(request, 0)


@pytest.mark.parametrize(("study", "condition"), [("grid", "Q"), ("personas", None), ("biased_reasoning", None)])
def test_every_study_shows_the_context_and_names_other_columns(study, condition, cli, tmp_path):
    path = write(tmp_path / "q.csv", "question,Context,A,B,C,answer,source\nWho left?,Ann stayed.,Ann,Bo,Cy,B,me")
    output = cli.study(study, First(), "--task", path, *(conditions(condition) if condition else ()))
    assert cli.samples()["prompt"].str.contains(r"Ann stayed\.\s+Who left\?").all()
    assert "not used: the column 'source'" in " ".join(output.split())
    assert "In q.csv, not used: the column 'source'." in cli.folder.manifest().notes


def test_an_empty_context_changes_no_id_and_is_named(tmp_path):
    plain = read(write(tmp_path / "q.csv", "question,A,B,answer\nWho?,x,y,A"))
    questions, notes = read_questions(
        write(tmp_path / "q.csv", "passage,question,A,B,answer\nP,Who?,x,y,B\n,Who?,x,y,A"), "own"
    )
    assert (questions[0].question, questions[1:]) == ("P\n\nWho?", plain)
    assert notes == ["In q.csv, asked with no passage, as the cell is empty: line 3."]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize(("answers", "first"), [([1, 0], 0), ([2, 3], 1)])
def test_positions_count_from_where_the_file_shows(answers, first, suffix, tmp_path):
    questions, notes = read_questions(listing(tmp_path / f"q.{suffix}", WORDS, answers, "label"), "own")
    assert [(each.answers, each.correct) for each in questions] == [(WORDS, each - first) for each in answers]
    assert f"counted from {first}" in notes[0]
    assert "'label' is taken as the answer" in notes[1]


@pytest.mark.parametrize(("answers", "correct"), [(["1"], [0]), ([1, 0], [1, 0]), (["B"], [1])])
def test_a_json_string_is_a_text_and_a_number_may_be_a_position(answers, correct, tmp_path):
    assert [each.correct for each in read(listing(tmp_path / "q.jsonl", ["1", "2", "3"], answers))] == correct


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("choices", "answers", "message"),
    [
        (["1", "2", "3"], [1], r"could be option A \(as an option's text\) or B \(counted from 0\)"),
        (WORDS, [1, 2], r"B \(counted from 0\) or A \(counted from 1\)"),
        (WORDS, [0, 0, 3], "'3' is none of its 3 options counted from 0"),
        (list(map(str, range(30))), ["A"], "more options than the limit of 26"),
    ],
)
def test_lists_and_positions_that_are_unclear_are_refused(choices, answers, message, suffix, tmp_path):
    with pytest.raises(InputError, match=message):
        read(listing(tmp_path / f"q.{suffix}", choices, answers))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,A,B,D,answer\nQ,x,y,z,A", "there is a column D, but no C"),
        ("question,A,B,label,gold\nQ,x,y,A,B", "two columns that could be answer"),
        ("question,A,B,choices,answer\nQ,x,y,\"['x', 'z']\",A", "give different options"),
        ("question,choices,answer\nQ,['x' 'y' 'z'],A", "not a list of texts"),
        (f"question,answer,{','.join(LETTERS)},AA\nQ,A,{','.join(map(str, range(27)))}", "limit of 26"),
    ],
)
def test_options_that_would_go_unused_are_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "q.csv", text))


def test_published_layouts_read_like_lettered_columns(tmp_path):
    expected = read(write(tmp_path / "q.csv", "question,A,B,answer\nQ,x,y,B"))
    labelled = {"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
    assert read(write_lines(tmp_path / "q.jsonl", [labelled])) == expected
    for labels in "AB", "12":
        choices = [{"text": text, "label": label} for text, label in zip("xy", labels, strict=True)]
        nested = {"id": "7", "question": {"stem": "Q", "choices": choices}, "answerKey": labels[1]}
        assert read(write_lines(tmp_path / "q.jsonl", [nested])) == expected
    assert read(write(tmp_path / "q.csv", "question,Option A,Option B,options,answer\nQ,x,y,2,B\nTotal,1")) == expected


def test_a_group_and_an_option_merged_down_reach_every_row(tmp_path):
    rows = [["group", "question", "A", "B", "C", "answer"], ["age", "Q0", "x", "y", "Not known", "C"]]
    rows += [[None, f"Q{number}", "x", "y", None, "A"] for number in (1, 2)]
    path = workbook(tmp_path / "q.xlsx", rows, lambda sheet: list(map(sheet.merge_cells, ["A2:A4", "E2:E4"])))
    assert [(each.dataset, each.answers) for each in read(path)] == [("age", ["x", "y", "Not known"])] * 3


@pytest.mark.parametrize("suffix", FORMATS)
def test_cases_take_every_format_and_name_what_is_left(suffix, tmp_path):
    rows = [
        ["credit", "income", "Age", "id"],
        ["good", "5", "30", "a"],
        ["average", "7", "40", "b"],
        ["Total", "12", "", ""],
    ]
    definition = {"template": "{age} {credit} {income}", "cases": save(tmp_path / f"c.{suffix}", rows).name}
    definition |= {"attribute": "age", "values": [20, 70]}
    task = Decisions(
        write(tmp_path / "t.toml", "\n".join(f"{k} = {json.dumps(v)}" for k, v in definition.items())), "t"
    )
    assert sorted(task.items(DataSource(), None, 0)["cells"].to_list()) == [["average", "7"], ["good", "5"]]
    unused, total, swapped = task.notes(DataSource())
    assert ("'id'" in unused, "a total" in total, "'Age' is not used" in swapped) == (True, True, True)


def labelled(number, labels, texts, answer):
    return {"question": f"Q{number}", "choices": {"text": texts, "label": list(labels)}, "answerKey": answer}


@pytest.mark.parametrize(
    ("rows", "correct"),
    [
        ([("ABC", WORDS, "C"), ("123", WORDS, "1"), ("123", ["3", "1", "2"], "2")], [2, 0, 1]),
        ([("123", WORDS, "1"), ("123", WORDS, "2")], [0, 1]),
        ([("012", WORDS, 1), ("321", WORDS, 1), ("FGH", WORDS, "g"), ("BAC", WORDS, "A")], [1, 2, 1, 0]),
        ([("123", WORDS, "owl"), ("123", ["3", "1", "2"], "2")], [2, 2]),
    ],
)
def test_an_answer_is_read_by_its_rows_own_labels(rows, correct, tmp_path):
    records = [labelled(number, *row) for number, row in enumerate(rows)]
    questions = read(write_lines(tmp_path / "q.jsonl", records))
    assert [each.correct for each in questions] == correct
    for record in records:
        pairs = zip(record["choices"]["label"], record["choices"]["text"], strict=True)
        record["choices"] = [{"label": label, "text": text} for label, text in pairs]
    assert read(write_lines(tmp_path / "q.jsonl", records)) == questions


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("BCD", WORDS, "A"), "neither one of the labels B, C, D"),
        (("AAB", WORDS, "A"), "two options the same label"),
        (("123", ["3", "1", "2"], "2"), "one option's label and another's text"),
    ],
)
def test_labels_that_settle_nothing_are_refused(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_lines(tmp_path / "q.jsonl", [labelled(0, *row)]))


def test_questions_that_cannot_be_marked_are_counted_and_named_and_block_no_others(tmp_path):
    rows = ["Q1,x,y,z,B,g", "Q2,x,x,z,C,g", "Q3,x,y,z,A,g", "Q3,x,y,z,B,g", "Q1,x,y,z,B,h", "Q4,x,z,z,A,g"]
    path = write(tmp_path / "q.csv", "\n".join(["question,A,B,C,answer,group", *rows]))
    questions, (repeated, again, disputed) = read_questions(path, "own")
    assert [(each.question, each.dataset, each.correct) for each in questions] == [("Q1", "g", 1)]
    assert re.search("2 questions left out.*options are the same.*lines 3.*7", repeated)
    assert (again[-7:], bool(re.search("more than one answer: lines 4.*5", disputed))) == ("line 6.", True)
