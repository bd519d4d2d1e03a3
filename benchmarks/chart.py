"""Whole-process rates as an SVG bar chart, one panel for each workload, traffic and medium."""

from collections.abc import Iterable, Iterator

from benchmarks.report import by_workload, short
from benchmarks.results import Result

PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, LINE, MARGIN = 450, 140, 240, 22, 16
FONT = 'font-family="sans-serif" font-size="13"'
OURS, THEIRS = "#0969da", "#afb8c1"


def chart(results: Iterable[Result]) -> str:
    panels = list(by_workload(result for result in results if result.figures).items())
    height = LINE * (2 + max((len(group) for _, group in panels), default=0))
    shapes = [_text(MARGIN, MARGIN + 10, "Input rows a second, whole process (longer is better)")]
    for number, (title, group) in enumerate(panels):
        row, column = divmod(number, 2)
        place = f"translate({MARGIN + column * PANEL_WIDTH} {MARGIN + 2 * LINE + row * height})"
        shapes += [f'<g transform="{place}">', *_panel(title, group), "</g>"]
    size = (
        f'width="{MARGIN + PANEL_WIDTH * (2 if len(panels) > 1 else 1)}" '
        f'height="{MARGIN + LINE + height * ((len(panels) + 1) // 2)}"'
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {FONT}>',
            # Without a background, the text could not be read on a dark page.
            f'<rect {size} fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _panel(title: str, group: list[Result]) -> Iterator[str]:
    yield _text(0, 0, title, ' font-weight="bold"')
    bars = sorted((each.figures.rate, each.engine.title) for each in group if each.figures)[::-1]
    for line, (rate, engine) in enumerate(bars, start=1):
        baseline, length = line * LINE, max(1, round(LONGEST_BAR * rate / bars[0][0]))
        colour = OURS if engine == "streamjoin" else THEIRS
        yield _text(0, baseline, engine)
        yield (
            f'<rect x="{LABEL_WIDTH}" y="{baseline - 13}" width="{length}" height="16" '
            f'fill="{colour}"/>'
        )
        yield _text(LABEL_WIDTH + length + 6, baseline, short(rate))


def _text(x: int, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}"{attributes}>{words}</text>'
