import warnings

import matplotlib
import pytest
from matplotlib.figure import Figure

from selfcorrect.report.figures import fonts
from tests.support.harness import models

NAMES = ["性别", "लिंग", "age"]


def test_an_installed_font_is_found_for_chinese_and_hindi(tmp_path):
    families, lacking = fonts.fonts_for(NAMES)
    if lacking:
        pytest.skip("needs fonts for Chinese and Hindi, such as Noto's")
    with matplotlib.rc_context({"font.family": families, "pdf.fonttype": 42}), warnings.catch_warnings(action="error"):
        (figure := Figure()).subplots().set_xticks(range(3), NAMES)
        figure.savefig(tmp_path / "figure.pdf")
    assert len(families) > len(fonts.fonts_for(["age ρ"])[0])


def test_without_such_a_font_the_page_says_so_and_the_svg_keeps_the_text(drawing, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(fonts, "_covering", lambda lacking: ([], lacking))
    rows = [f"Is it {number}?,Yes,No,A,{name}" for name in NAMES for number in range(3)]
    (tmp_path / "own.csv").write_text(
        "\n".join(["question,A,B,answer,group", *(row.replace("?", f" {at}?") for at, row in enumerate(rows))])
    )
    drawing.run(*models(llama), "--task", "own.csv", "--condition", "Q")
    assert "No installed font has the letters" in drawing.page
    svg = (drawing.folder.figures_path / "own-by-category.svg").read_text()
    assert all(f">{name}</text>" in svg for name in NAMES)
