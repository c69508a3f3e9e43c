"""What `explain` returns."""

import dataclasses
import textwrap
from typing import Any


@dataclasses.dataclass(frozen=True)
class Finding:
    topic: str  # "runs", "graph", "vmap", "copies", "lock", "replicas", "backward" or "state".
    text: str
    remedy: str = ""  # Empty if there is nothing to improve.


@dataclasses.dataclass(frozen=True)
class CallReport:
    """One wrapped function, with one kind of arguments."""

    name: str
    arguments: str
    findings: tuple[Finding, ...]

    def __str__(self) -> str:
        lines = [f"{self.name}({self.arguments})"]
        for finding in self.findings:
            lines.append(_paragraph(finding.topic, finding.text))
            if finding.remedy:
                lines.append(_paragraph("", f"-> {finding.remedy}"))
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    calls: tuple[CallReport, ...]
    result: Any  # What the function returned.

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self.calls)) or "It made no torch calls."


def _paragraph(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {label:<10}", subsequent_indent=" " * 12)
