"""Markdown tables, aligned so that they read as well in a terminal as in a page."""

from collections.abc import Mapping, Sequence


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """The keys are the headings. The first column is aligned left, and the others right."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    for first, *others in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def against_limit(value: float, limit: float) -> str:
    return f"at most {limit:g}: {'met' if value <= limit else 'MISSED'}"


def against_target(speed_up: float, target: float) -> str:
    return f"at least {target:g}: {'met' if speed_up >= target else 'MISSED'}"
