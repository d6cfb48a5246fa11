from hypothesis import given
from hypothesis import strategies as st

from selfcorrect.common.readers.numbers import parse_number


@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_round_trip(hundredths, marks):
    text = f"{hundredths / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_number(text) == hundredths / 100
