"""Writes .github/workflows/gpu.yml from the template beside this file and the scenarios in tests/gpu."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from gpu_select import IMAGE, PREFIX

ROOT = Path(__file__).resolve().parents[1]
TEMPLATE, WORKFLOW = ".ci/gpu_workflow.template.yml", ".github/workflows/gpu.yml"
COMMAND = "uv run python .ci/gpu_workflow.py"


def declared() -> dict[str, list[dict[str, Any]]]:
    """The scenarios under each label, as gpu_select.py reads them."""
    sys.path[:0] = [str(ROOT / "tests/gpu"), str(ROOT / "tests/cpu/support")]
    from scenarios import LABELS, all_scenarios

    table: dict[str, list[dict[str, Any]]] = {label: [] for label in LABELS}
    for scenario in (scenarios := all_scenarios()):
        if files := [other.file for other in scenarios if other.name == scenario.name and other is not scenario]:
            sys.exit(f"{scenario.file} and {files[0]} both declare {scenario.name}. Rename one.")
        fields = ("name", "gpus", "minutes", "node_id", "files", "prepared")
        table[scenario.label].append({field: getattr(scenario, field) for field in fields})
    return table


def render(table: dict[str, list[dict[str, Any]]]) -> str:
    targets = [PREFIX + label for label in table if table[label]] + [PREFIX + IMAGE]
    targets += [scenario["name"] for scenarios in table.values() for scenario in scenarios]
    # A scenario to a line, so that a change to the list reads well in a diff.
    sections = [
        f'"{label}": [' + ",".join(f"\n  {json.dumps(scenario)}" for scenario in scenarios) + "\n]"
        for label, scenarios in table.items()
    ]
    fillings = {
        "- TARGETS": [f"- {json.dumps(target)}" for target in targets],
        "TABLE": ["{", *",\n".join(sections).splitlines(), "}"],
    }
    lines = [f"# Generated from {TEMPLATE} and tests/gpu by: {COMMAND}"]
    for line in (ROOT / TEMPLATE).read_text(encoding="utf-8").splitlines():
        text = line.lstrip()
        lines += [line.removesuffix(text) + filling for filling in fillings.get(text, [text])]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing, and fail if the workflow is out of date")
    mode.add_argument("--table", action="store_true", help="write nothing, and print the scenarios as JSON")
    arguments, table, path = parser.parse_args(), declared(), ROOT / WORKFLOW
    if arguments.table:
        print(json.dumps(table))
    elif not arguments.check:
        path.write_text(render(table), encoding="utf-8", newline="\n")
    elif not path.exists() or path.read_text(encoding="utf-8") != render(table):
        sys.exit(f"{WORKFLOW} is out of date. Run: {COMMAND}")


if __name__ == "__main__":
    main()
