"""The parts for building a study of your own. docs/python.md explains each of these."""

from selfcorrect.analysis.criteria import Criteria
from selfcorrect.analysis.estimates.statistics import Clusters
from selfcorrect.common.options import option
from selfcorrect.common.requests import Message, Request
from selfcorrect.tasks.conditions import Condition
from selfcorrect.tasks.data import DataFile
from selfcorrect.tasks.scores import diagnostics, probabilities, top_shares
from selfcorrect.tasks.spec import TaskSpec
from selfcorrect.tasks.task import Claim, Effect, Task
from selfcorrect.tasks.views import ByCondition, Curves, ItemScatter, SideBySide, SliceMap, Table
from selfcorrect.training.recipes import Made, Recipe

__all__ = [
    "ByCondition",
    "Claim",
    "Clusters",
    "Condition",
    "Criteria",
    "Curves",
    "DataFile",
    "Effect",
    "ItemScatter",
    "Made",
    "Message",
    "Recipe",
    "Request",
    "SideBySide",
    "SliceMap",
    "Table",
    "Task",
    "TaskSpec",
    "diagnostics",
    "option",
    "probabilities",
    "top_shares",
]
