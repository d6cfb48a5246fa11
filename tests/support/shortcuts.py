"""Figures, the page's items and MLflow take seconds in every run, and have tests of their own.

Run as a module, this is the command line without them.
"""

from selfcorrect.cli.main import main
from selfcorrect.driver.computing import training
from selfcorrect.driver.publishing import publisher as publish
from selfcorrect.report.figures import files as figure_files
from selfcorrect.report.page import writing as page


def take_shortcuts(replace=setattr, *, figures=False, tracking=False):
    if not figures:
        for name in "training_charts", "overview_charts", "charts":
            replace(figure_files, name, lambda *_: [])
        replace(page, "listings", lambda *_: [])
        replace(page, "_chart_library", lambda: "")
    if not tracking:
        replace(publish, "log_sweep", lambda *_: None)
        replace(publish, "prepare", lambda *_: None)
        replace(training, "log_training", lambda *_: None)


if __name__ == "__main__":
    take_shortcuts()
    main()
