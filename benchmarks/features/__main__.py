from importlib import import_module

import click

from benchmarks import report

PARTS = (
    "joins",
    "windows",
    "signals",
    "recovery",
    "parallelism",
    "state",
    "corrections",
    "formats",
    "connectors",
    "traffic",
    "service",
    "analytics",
    "wide",
)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--scale", default=1.0, help="Of the inputs' sizes.")
def main(parts: tuple[str, ...], scale: float) -> None:
    """Measure streamjoin's features, and print a Markdown table for each part (default: all)."""
    print(report.machine())
    for part in parts or PARTS:
        rows = import_module(f"benchmarks.features.{part}").run(scale)
        print(f"\n## {part.title()}\n\n| | measured |\n|---|---|")
        print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
