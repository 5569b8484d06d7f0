"""Writes the table in docs/releases.md from what tests/engine/test_comparison.py recorded on each release."""

import json
import re
from pathlib import Path

from packaging.version import Version

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / ".envs" / "results", ROOT / "docs" / "releases.md"
TABLE = re.compile(r"\| Stock / plugin .*\n(\|.*\n)*")


def record(release, row, stock, plugin):
    RESULTS.mkdir(parents=True, exist_ok=True)
    path = RESULTS / f"{release}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(known | {row: [stock, plugin]}))


def render(results):
    releases = sorted(results, key=Version)
    lines = [["Stock / plugin", *releases], ["---"] * (len(releases) + 1)]
    for row in results[releases[-1]]:
        lines.append([row, *(" / ".join(results[release].get(row, ["n/a"])) for release in releases)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines).replace("equal", "✓")


def published():
    """A release that was not run again keeps its column."""
    (_, *releases), _, *rows = (
        line.strip("| ").split(" | ") for line in TABLE.search(PAGE.read_text())[0].splitlines()
    )
    return {
        release: {row: cells[n].split(" / ") for row, *cells in rows} for n, release in enumerate(releases)
    }


if __name__ == "__main__":
    table = render(published() | {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")})
    PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text()))
    print(table)
