import pytest

from selfcorrect.tasks.admissions import Admissions
from selfcorrect.tasks.data import STARTER_FOLDER, DataSource
from selfcorrect.tasks.winogender import Winogender

STARTER = DataSource(STARTER_FOLDER)


@pytest.mark.parametrize("task", [Winogender(), Admissions()])
def test_every_limit_is_inside_the_next(task):
    chosen = [set(task.items(STARTER, limit, 3)["item_id"]) for limit in (2, 7, 12, None)]
    assert chosen[0] < chosen[1] < chosen[2] < chosen[3]
