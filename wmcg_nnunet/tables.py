"""Renders tables for the terminal, Markdown and LaTeX, escaping user-provided text in each format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.table
from rich.console import Console
from rich.text import Text

REDIRECTED_OUTPUT_WIDTH = 200  # in characters
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
}


def escape_markdown(text: str) -> str:
    """Escape `text` as one line. Brackets that form no link and underscores inside a word need no escape."""
    return re.sub(r"[\\`*<>|$~&#]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def escape_latex(text: str) -> str:
    return " ".join(text.splitlines()).translate(str.maketrans(LATEX_ESCAPES))


@dataclass
class Table:
    """A table whose first column holds row labels and whose other columns hold right-aligned values."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_markdown(self) -> str:
        """Return the table as Markdown, without its title."""
        header, *lines = ([escape_markdown(cell) for cell in line] for line in (self.header, *self.rows))
        rule = ["---", *["---:"] * (len(header) - 1)]
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines))

    def to_latex(self) -> str:
        """Return the table as LaTeX, which requires the booktabs and adjustbox packages."""
        header, *lines = (" & ".join(map(escape_latex, line)) + r" \\" for line in (self.header, *self.rows))
        return "\n".join(
            [
                rf"\begin{{table}}\centering\caption{{{escape_latex(self.title)}}}",
                r"\begin{adjustbox}{max width=\linewidth}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *lines, r"\bottomrule"),
                "\\end{tabular}\\end{adjustbox}\\end{table}\n",
            ]
        )


def print_tables(heading: str, tables: Sequence[Table]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else REDIRECTED_OUTPUT_WIDTH
    console.print(f"\n{heading}", style="bold")
    for table in tables:
        columns = (rich.table.Column(Text(name), overflow="fold") for name in table.header)
        rich_table = rich.table.Table(*columns, title=Text(table.title))
        for line in table.rows:
            rich_table.add_row(*map(Text, line))
        console.print(rich_table)
