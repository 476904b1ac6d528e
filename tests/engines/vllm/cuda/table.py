"""The manual's table of models. With WRITE_TABLE=1 the tests write their rows, and check none."""

import os
import re
from pathlib import Path

PAGE = Path(__file__).parents[4] / "docs" / "vllm-models.md"

# Each refusal must have one of the reasons that the page explains.
_REASONS = {
    "window's block": r"its block size is",
    "compressed block": r"its number of rows in a block is",
    "heads not split": r"its KV head count is",
    "dtype": r"its KV dtype is|its head size in bytes is|its key is not ours",
    "not causal": r"cannot reuse their KV",
    "vLLM's list": r"only transferred by",
}


def _reason(refusal):
    found = [name for name, pattern in _REASONS.items() if re.search(pattern, refusal)]
    assert found, f"the manual does not explain this: {refusal}"
    return found[0]


def _both_ways(up, down):
    if not (up or down):
        return "yes"
    ways = "no" if up and down else "only to fewer" if up else "only to more"
    return f"{ways}: {_reason(up or down)}"


def _cells(found):
    if "refused" in found:
        return ["", f"no: {_reason(found['refused'])}", "", ""]
    tiers = "yes" if found.get("is_shared") else "equal sizes"
    if found["prefixes"]:
        tiers = f"no: {_reason(found['prefixes'])}"
    unequal = _both_ways(found["up"], found["down"]) if found["ranks"] > 1 else ""
    return [str(found["ranks"]), "yes", unequal, tiers]


def row_of(name, on_h100, on_b200, across):
    pairs = zip(_cells(on_h100), _cells(on_b200), strict=True)
    cells = [one if one == other else f"H100 {one}; B200 {other}" for one, other in pairs]
    refusal = next(filter(None, across), None)
    between = f"no: {_reason(refusal)}" if refusal else "yes" if across else ""
    return f"| {' | '.join([name, *cells, between])} |"


def check_row(name, row):
    lines = PAGE.read_text().splitlines()
    (at,) = [at for at, line in enumerate(lines) if line.startswith(f"| {name} |")]
    if os.environ.get("WRITE_TABLE"):
        lines[at] = row
        PAGE.write_text("\n".join(lines) + "\n")
    assert lines[at] == row
