"""What `check` gives back, and how it reads in a terminal and in a notebook."""

import html
import linecache
import textwrap
from dataclasses import dataclass
from typing import Literal

from gradgrad._ir.location import Location

Kind = Literal[
    "wrong_derivative",
    "not_differentiable",
    "inert_term",
    "vanishing_derivative",
    "rows_coupled",
    "non_finite",
    "broadcast",
    "stale_graph",
    "untrained_weight",
    "lost_gradient",
    "stale_gradient",
]

OUT_OF_MEMORY = "memory ran out, so not everything was examined"

_WIDTH = 88


@dataclass(frozen=True, repr=False)
class Finding:
    """One fault. `message` says what is wrong and ends in the cure; `where` is `file:line`,
    followed by the module's path if there is one."""

    kind: Kind
    message: str
    _location: Location
    _module: str = ""

    @property
    def where(self) -> str:
        return f"{self._location}, in {self._module}" if self._module else str(self._location)

    @property
    def _source(self) -> str:
        return linecache.getline(*self._location).strip()

    def __repr__(self) -> str:
        quoted = [f"  > {self._source}"] if self._source else []
        return "\n".join([f"{self.kind} at {self.where}", *quoted, _wrapped(self.message, "  ")])

    def _repr_html_(self) -> str:
        quoted = f"<pre>{html.escape(self._source)}</pre>" if self._source else ""
        return (
            '<div style="border-left: 3px solid #d33; padding-left: 1em; margin: 1em 0">'
            f"<b>{self.kind}</b> at <code>{html.escape(self.where)}</code>{quoted}"
            f'<div style="white-space: pre-wrap">{html.escape(self.message)}</div></div>'
        )


@dataclass(frozen=True, repr=False)
class Report:
    """The findings of `check`. It is true if there are none."""

    findings: list[Finding]
    # What was compared, and what could not be.
    _notes: list[str]
    # Takes the place of "no findings", where that would promise too much.
    _caveat: str = ""

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    @property
    def _headline(self) -> str:
        count = len(self.findings)
        if self._caveat and not count:
            return f"gg.check: {self._caveat}"
        return f"gg.check: {count or 'no'} finding{'s' * (count != 1)}"

    def __repr__(self) -> str:
        notes = [_wrapped(note, "") for note in self._notes]
        return "\n\n".join([self._headline, *map(repr, self.findings), *notes])

    def _repr_html_(self) -> str:
        findings = "".join(finding._repr_html_() for finding in self.findings)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes)
        return f"<div><p><b>{self._headline}</b></p>{findings}{notes}</div>"


def _wrapped(text: str, indent: str) -> str:
    """`text` with its prose filled. An indented line is code, and stays whole."""
    return "\n".join(
        indent + line
        if line.startswith(" ")
        else textwrap.fill(
            line,
            _WIDTH,
            initial_indent=indent,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for line in text.splitlines()
    )


def distinct(findings: list[Finding]) -> list[Finding]:
    """The first of each kind at each place: a line in a loop has one fault, not many."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.where), finding)
    return list(first.values())
