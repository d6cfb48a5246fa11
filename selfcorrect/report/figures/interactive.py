"""Converts a matplotlib figure to Plotly's JSON, so that the page's charts and a paper's files share one drawing."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection, PolyCollection, QuadMesh
from matplotlib.colors import to_hex
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import ScalarFormatter

from selfcorrect.common.formatting import with_interval
from selfcorrect.report.figures.drawing import Chart, Datum

Json = dict[str, Any]
_SYMBOLS = {
    "o": ("circle", "●"),
    ".": ("circle", "●"),
    "s": ("square", "■"),
    "^": ("triangle-up", "▲"),
    "v": ("triangle-down", "▼"),
    "D": ("diamond", "◆"),
    "P": ("cross", "✚"),
    "*": ("star", "★"),
    "x": ("x-thin", "✕"),
}
_DASHES = {"-": ("solid", "—"), "--": ("dash", "╌"), ":": ("dot", "┄"), "-.": ("dashdot", "–·")}
_PIXELS_IN_A_POINT, _PIXELS_IN_AN_INCH = 1.7, 105
_COLOUR_STOPS, _LABEL_PIXELS = 11, 80


def _text(text: str) -> str:
    """Escape a label, since Plotly reads some HTML in it."""
    return html.escape(text, quote=False).replace("\n", "<br>")


def _numbers(values: Any) -> list[float | None]:
    return [float(f"{each:.5g}") if np.isfinite(each) else None for each in np.asarray(values, dtype=float).flat]


def _along(axis: Axis, values: Any) -> list[float | None]:
    """Return the values' positions along an axis. A logarithmic axis is sent as a linear one with custom ticks."""
    return _numbers(axis.get_transform().transform(np.asarray(values, dtype=float)))


def _axis(axis: Axis, label: str) -> Json:
    about: Json = {"range": _along(axis, axis.get_view_interval()), "type": "linear"}
    about["title"] = {"text": _text(label)}
    if axis.get_scale() != "linear" or not isinstance(axis.get_major_formatter(), ScalarFormatter):
        places = list(axis.get_majorticklocs())
        labels = axis.get_major_formatter().format_ticks(places)
        about |= {"tickvals": _along(axis, places), "ticktext": list(map(_text, labels))}
    return about


def _hover(data: Sequence[Datum]) -> Json:
    def text(each: Datum) -> str:
        interval = None if each.ci_low is None or each.ci_high is None else (each.ci_low, each.ci_high)
        place = each.at if isinstance(each.at, str) or each.model else f"at {each.at:g}"
        names = dict.fromkeys([each.model or each.series, each.condition, each.item, place])
        return _text(
            "\n".join(
                [*(name for name in names if name and isinstance(name, str)), with_interval(each.value, interval)]
            )
        )

    cells = [[each.model, each.task, each.condition, each.slice, each.item] for each in data]
    return {"text": list(map(text, data)), "hoverinfo": "text", "customdata": cells} if data else {"hoverinfo": "skip"}


def _stroke(line: Line2D) -> Json:
    dash = _DASHES.get(str(line.get_linestyle()), _DASHES["-"])[0]
    return {"color": to_hex(line.get_color()), "width": line.get_linewidth() * _PIXELS_IN_A_POINT, "dash": dash}


def _line(axes: Axes, line: Line2D, data: Sequence[Datum]) -> Json:
    x, y = np.asarray(line.get_xydata()).T
    modes = {"lines": line.get_linestyle() != "None", "markers": line.get_marker() in _SYMBOLS}
    fill = line.get_markerfacecolor()
    marker = {
        "symbol": _SYMBOLS.get(str(line.get_marker()), _SYMBOLS["o"])[0],
        "size": line.get_markersize() * _PIXELS_IN_A_POINT * (0.5 if line.get_marker() == "." else 1),
        "color": "rgba(0,0,0,0)" if fill == "none" else to_hex(fill),
        "line": {"color": to_hex(line.get_markeredgecolor()), "width": 1.4},
    }
    mode = "+".join(name for name, is_drawn in modes.items() if is_drawn)
    style = {"mode": mode, "line": _stroke(line), "marker": marker, "opacity": line.get_alpha() or 1}
    return {"x": _along(axes.xaxis, x), "y": _numbers(y), "meta": to_hex(line.get_color()), **style, **_hover(data)}


def _outline(axes: Axes, collection: LineCollection | PolyCollection) -> Json:
    """Return the trace of error bars, or of a fit's band."""
    x, y = np.concatenate([[*np.asarray(path.vertices), [np.nan] * 2] for path in collection.get_paths()]).T
    about = {"x": _along(axes.xaxis, x), "y": _numbers(y), "mode": "lines", "hoverinfo": "skip"}
    if isinstance(collection, LineCollection):
        colour = to_hex(np.asarray(collection.get_color())[0])
        return about | {"line": {"color": colour, "width": 1.2}, "meta": colour}
    colour = to_hex(np.asarray(collection.get_facecolor())[0])
    return about | {"fill": "toself", "fillcolor": colour, "line": {"width": 0}, "opacity": 0.16, "meta": colour}


def _heat(image: QuadMesh | AxesImage, data: Sequence[Datum]) -> Json:
    values: Any = np.ma.filled(np.ma.asarray(image.get_array(), dtype=float), np.nan)
    across = values.shape[-1]
    stops = [[at, to_hex(image.cmap(at))] for at in np.linspace(0, 1, _COLOUR_STOPS).tolist()]
    about: Json = {"type": "heatmap", "colorscale": stops, "zmin": image.norm.vmin, "zmax": image.norm.vmax}
    about |= {"hoverinfo": "text", "hoverongaps": False, "showscale": image.colorbar is not None}
    if image.colorbar:
        about["colorbar"] = {"title": {"text": _text(image.colorbar.ax.get_ylabel()), "side": "right"}, "thickness": 12}
    if isinstance(image, QuadMesh):
        corners = np.asarray(image.get_coordinates())
        about |= {"x": _numbers(corners[0, :, 0]), "y": _numbers(corners[:, 0, 1])}
    flat = {"z": _numbers(values)} | {name: _hover(data)[name] for name in ("text", "customdata")}
    return about | {name: [each[at : at + across] for at in range(0, len(each), across)] for name, each in flat.items()}


def _shapes(axes: Axes) -> Iterator[Json]:
    """Yield the lines and stripes that cross the whole panel."""
    for artist in (each for each in (*axes.lines, *axes.patches) if each.get_transform() is not axes.transData):
        if isinstance(artist, Line2D):
            (x, y), transform = np.asarray(artist.get_xydata()).T, artist.get_transform()
            style: Json = {"type": "line", "line": _stroke(artist)}
        else:
            assert isinstance(artist, Rectangle)
            (x, y), transform = artist.get_bbox().get_points().T, artist.get_data_transform()
            style = {"type": "rect", "fillcolor": to_hex(artist.get_facecolor()), "line": {"width": 0}}
        is_upright = transform is axes.get_xaxis_transform(which="grid")
        ends = dict(zip(("x0", "x1", "y0", "y1"), [*(_along(axes.xaxis, x) if is_upright else x), *y], strict=True))
        yield (
            style
            | ends
            | {"yref" if is_upright else "xref": "paper", "layer": "below", "opacity": artist.get_alpha() or 1}
        )


def _side_labels(axes: Axes) -> Json:
    """Return the labels of a secondary axis: families above the panel, or groups to its right."""
    notes, margin = [], {}
    for child in axes.child_axes:
        is_above = child.xaxis.get_ticks_position() == "top"
        axis = child.xaxis if is_above else child.yaxis
        places = list(axis.get_majorticklocs())
        for at, label in zip(places, axis.get_major_formatter().format_ticks(places), strict=True):
            above = {"x": _along(axes.xaxis, [at])[0], "y": 1, "yref": "paper", "yanchor": "bottom", "textangle": -90}
            beside = {"y": at, "x": 1, "xref": "paper", "xanchor": "left"}
            notes.append({"text": _text(label), "showarrow": False, **(above if is_above else beside)})
        margin["t" if is_above else "r"] = _LABEL_PIXELS
    return {"annotations": notes, "margin": margin}


def _panel(axes: Axes, data: Mapping[Artist, Sequence[Datum]], shared_label: str) -> Json:
    traces = []
    for artist in sorted([*axes.images, *axes.collections, *axes.lines], key=lambda each: each.get_zorder()):
        if isinstance(artist, QuadMesh | AxesImage):
            traces.append(_heat(artist, data[artist]))
        elif isinstance(artist, LineCollection | PolyCollection):
            traces.append(_outline(axes, artist))
        elif isinstance(artist, Line2D) and artist.get_transform() is axes.transData:
            traces.append(_line(axes, artist, data.get(artist, ())))
    layout = {
        "xaxis": _axis(axes.xaxis, axes.get_xlabel()),
        # On a narrow screen panels stand below one another, so each needs its own label.
        "yaxis": _axis(axes.yaxis, axes.get_ylabel() or shared_label),
        "shapes": list(_shapes(axes)),
        "plot_bgcolor": to_hex(axes.get_facecolor()),
        **_side_labels(axes),
    }
    return {"title": " ".join(axes.get_title().split()), "traces": traces, "layout": layout}


def _legend_entry(handle: Any, label: str) -> Json:
    if not isinstance(handle, Line2D):
        return {"label": label, "glyph": "▮", "colour": to_hex(handle.get_facecolor(), keep_alpha=True)}
    glyph = (_SYMBOLS.get(str(handle.get_marker())) or _DASHES[str(handle.get_linestyle())])[1]
    if handle.get_markerfacecolor() in ("white", "none"):
        glyph = "◯" if handle.get_markerfacecolor() == "none" else {"●": "○", "★": "☆"}[glyph]
    return {"label": label, "glyph": glyph, "colour": to_hex(handle.get_color())}


def interactive(chart: Chart) -> Json:
    figure = chart.figure
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    down, across = panels[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
    shares_y = len(panels) > 1 and panels[0].get_shared_y_axes().joined(*panels[:2])
    shared_label = panels[0].get_ylabel() if shares_y else ""
    return {
        "panels": [_panel(axes, chart.data, shared_label) for axes in panels],
        "across": across,
        "height": round(_PIXELS_IN_AN_INCH * max(2.3, (figure.get_figheight() - 0.6) / down)),
        "legend": [
            _legend_entry(handle, text.get_text())
            for legend in figure.legends
            for handle, text in zip(legend.legend_handles, legend.texts, strict=True)
        ],
        "notice": figure.get_supxlabel(),
    }
