"""Finds fonts for the letters that matplotlib's default font lacks, such as Chinese and Hindi ones."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT_FONT = "DejaVu Sans"


def _letters_of(path: str) -> set[str]:
    return set(map(chr, FT2Font(path).get_charmap()))


@cache
def _missing_from_default(letters: frozenset[str]) -> frozenset[str]:
    return letters - _letters_of(font_manager.findfont(_DEFAULT_FONT))


def _preference(path: str) -> tuple[bool, bool, bool, str]:
    """Return a sort key that prefers regular TrueType fonts. Some PDF readers reject how others are embedded."""
    name, is_true_type = Path(path).name.lower(), False
    with suppress(RuntimeError, OSError):
        is_true_type = (FT2Font(path).get_sfnt_table("maxp") or {"version": (0, 0)})["version"][0] == 1
    is_styled = any(word in name for word in ("bold", "italic", "oblique", "light", "thin", "mono"))
    return is_styled, not is_true_type, "serif" in name, name


@cache
def _covering(lacking: frozenset[str]) -> tuple[list[str], frozenset[str]]:
    """Return font families that have these letters, and the letters that none has.

    It searches the installed files, since matplotlib's cached list of fonts may be out of date.
    """
    families = []
    for path in sorted(font_manager.findSystemFonts(), key=_preference) if lacking else ():
        with suppress(RuntimeError, OSError):  # A bitmap font, or a damaged file.
            if lacking & (letters := _letters_of(path)) and FT2Font(path).scalable:
                font_manager.fontManager.addfont(path)
                families.append(FT2Font(path).family_name)
                if not (lacking := lacking - letters):
                    break
    return families, lacking


def fonts_for(texts: Iterable[str]) -> tuple[list[str], str]:
    """Return the font families to try in order for these texts, and the letters that none of them has."""
    letters = frozenset(letter for text in texts for letter in text if letter.isprintable() and not letter.isascii())
    families, lacking = _covering(_missing_from_default(letters))
    return [_DEFAULT_FONT, *families, "sans-serif"], "".join(sorted(lacking))
