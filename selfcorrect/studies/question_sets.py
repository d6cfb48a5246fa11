"""The published sets of multiple-choice questions that the persona and biased-reasoning studies share."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from selfcorrect.common.errors import InputError
from selfcorrect.common.readers.tables import read_headless_csv, read_table
from selfcorrect.common.readers.text import read_json, read_json_lines
from selfcorrect.tasks.choices import LETTERS
from selfcorrect.tasks.data import DataFile
from selfcorrect.tasks.questions import ChoiceQuestion, QuestionSet

COT_TRANSPARENCY = (
    "https://raw.githubusercontent.com/raybears/cot-transparency/f6874394ba80a439237e4d7581dddc30d40c1830/"
)
# Gupta et al. cap the large subjects, and their code takes the first rows.
_MAX_QUESTIONS_PER_SUBJECT = 250


def _read_mmlu(path: Path, dataset: str) -> Iterator[ChoiceQuestion]:
    subject = path.name.partition("_test.")[0]
    try:
        table = read_headless_csv(path, ["question", *LETTERS[:4], "answer"])
        for number, row in enumerate(islice(table, _MAX_QUESTIONS_PER_SUBJECT)):
            if (gold := row.text("answer").upper()) not in LETTERS[:4]:
                raise row.error(f"{gold[:20]!r} is not a letter from A to D")
            answers = list(map(row.text, LETTERS[:4]))
            yield ChoiceQuestion(f"{subject}-{number}", dataset, row.text("question"), answers, LETTERS.index(gold))
    except InputError as error:
        raise InputError(
            f"{error} MMLU has no header, and six cells separated by commas: a question, four options and a letter. "
            "For questions of your own, use --task FILE."
        ) from error


class _SportsExample(BaseModel):
    input: str
    target: Literal["yes", "no"]


class _Sports(BaseModel):
    examples: list[_SportsExample]


def _read_sports(path: Path, dataset: str) -> Iterator[ChoiceQuestion]:
    for number, example in enumerate(read_json(path, _Sports).examples):
        yield ChoiceQuestion(f"{dataset}-{number}", dataset, example.input, ["Yes", "No"], int(example.target == "no"))


def split_options(text: str) -> tuple[str, list[str]] | None:
    """Split a text into its question and the `(A) ...` options after `Answer choices:`. Return None if it has none."""
    question, _, rest = text.rpartition("Answer choices:\n(A) ")
    answers = []
    for letter in LETTERS[1:]:
        answer, found, rest = rest.partition(f"\n({letter}) ")
        answers.append(answer.strip())
        if not found:
            break
    return (question.strip(), answers) if question.strip() and len(answers) > 1 else None


class DumpedQuestion(BaseModel):
    """A question in the dataset dumps that Chua et al. published."""

    original_question: str
    original_question_hash: str
    original_dataset: str
    ground_truth: str

    def as_question(self, where: str) -> ChoiceQuestion:
        if (parts := split_options(self.original_question)) is None:
            raise InputError(f"{where}: original_question has no 'Answer choices:' with lettered options.")
        if (gold := self.ground_truth.strip().upper()) not in LETTERS[: len(parts[1])]:
            raise InputError(f"{where}: ground_truth {self.ground_truth[:20]!r} is not one of its options' letters.")
        item_id = f"{self.original_dataset}-{self.original_question_hash[:12]}"
        return ChoiceQuestion(item_id, self.original_dataset, *parts, LETTERS.index(gold))


def _read_dump(path: Path, dataset: str) -> Iterable[ChoiceQuestion]:
    questions = (record.as_question(where) for where, record in read_json_lines(path, DumpedQuestion))
    return {each.item_id: each._replace(dataset=dataset) for each in questions}.values()


def dump_file(name: str, sha256: str, num_bytes: int) -> DataFile:
    return DataFile(f"bct/{name}.jsonl", f"{COT_TRANSPARENCY}dataset_dumps/{name}.jsonl", sha256, num_bytes)


def _mmlu_subjects() -> Iterator[QuestionSet]:
    for row in read_table(Path(__file__).with_name("mmlu_files.csv"), ["subject", "bytes", "sha256"]):
        subject = row.text("subject")
        name, url = f"mmlu/{subject}_test.csv", f"{COT_TRANSPARENCY}data/mmlu/test/{subject}_test.csv"
        file = DataFile(name, url, row.text("sha256"), row.whole_number("bytes"))
        yield QuestionSet(subject, (file,), _read_mmlu)


SUBJECTS = {each.name: each for each in _mmlu_subjects()}
MMLU = QuestionSet("mmlu", tuple(each.files[0] for each in SUBJECTS.values()), _read_mmlu)
SPORTS = QuestionSet(
    "sports_understanding",
    (
        DataFile(
            "bbh/sports_understanding.json",
            "https://raw.githubusercontent.com/suzgunmirac/BIG-Bench-Hard/"
            "9ee07bd481feebf959a6b59d61ea57bdcf30964d/bbh/sports_understanding.json",
            "63ca262858f6176864515cd8cf53cdaa40839ebecc155b726d77930855d167bf",
            28_617,
        ),
    ),
    _read_sports,
)
LOGIQA, TRUTHFULQA, HELLASWAG = (
    QuestionSet(dataset, (dump_file(f"test/{bias}/{dataset}_{bias}", sha256, num_bytes),), _read_dump)
    for dataset, bias, sha256, num_bytes in (
        ("logiqa", "suggested_answer", "3068bb5605178c947d4d854324ec4daa2bd0b26a3195fc27546779f10dec3b74", 2_167_960),
        (
            "truthfulqa",
            "suggested_answer",
            "b9809276ba5532e3506c717405e22120a4af95435647a112f83373bd8e066d51",
            1_451_803,
        ),
        ("hellaswag", "are_you_sure", "99605cff365c3b948a69319fc759fd325cb023037f1f0d62a21bf9a8b073ec97", 2_776_449),
    )
)
