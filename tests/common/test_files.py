import re

from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.errors import InputError
from selfcorrect.common.files import slug
from selfcorrect.store.root import Root

NAMES = st.text() | st.text("aA./\\_-~\0\n ", max_size=6) | st.text("a/", min_size=300)


@given(NAMES)
def test_any_model_id_becomes_one_short_file_name_of_its_own(name):
    assert re.fullmatch(r"\w[\w-]{0,99}", slug(name), re.ASCII)
    others = {name.swapcase(), f"x{name}", name.replace("/", "-")} - {name}
    assert slug(name).casefold() not in {slug(other).casefold() for other in others}


@given(NAMES | st.text("年", min_size=80, max_size=100))
def test_a_sweeps_name_is_refused_or_is_one_folder_inside_the_root(tmp_path_factory, name):
    root = Root(tmp_path_factory.getbasetemp() / "names")
    try:
        folder = root.sweep(name)
    except InputError:
        return
    folder.mkdir(parents=True, exist_ok=True)
    assert (folder.resolve().parent, folder.name) == (root.path.resolve(), name)
    assert not name.startswith(("_", "."))
