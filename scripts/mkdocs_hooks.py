"""MkDocs hooks that add the repository's top-level pages to the site and generate the command and API references."""

import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import wmcg_nnunet

ROOT = Path(__file__).parents[1]
TOP_LEVEL_PAGES = ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")


def build_command_reference() -> str:
    """Return the Markdown that Typer generates for every `wmcg` command."""
    command = [sys.executable, "-m", "typer", "--app", "app", "wmcg_nnunet.cli", "utils", "docs", "--name", "wmcg"]
    markdown = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    # Typer truncates the summaries in its command lists, and the table of contents lists the same commands.
    markdown = re.sub(r"^\*\*Commands\*\*:\n\n(\* .*\n)+", "", markdown, flags=re.MULTILINE)
    return markdown.replace("# `wmcg`\n", "## `wmcg`\n", 1)


def build_api_reference() -> str:
    """Return an mkdocstrings directive for every public name."""
    return "\n\n".join(f"::: wmcg_nnunet.{name}" for name in wmcg_nnunet.__all__)


# By page, the function whose result replaces PLACEHOLDER.
REFERENCE_BUILDERS = {"commands.md": build_command_reference, "api.md": build_api_reference}
PLACEHOLDER = "<!-- generated reference -->"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in TOP_LEVEL_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    name = page.file.src_uri
    if name in REFERENCE_BUILDERS:
        if PLACEHOLDER not in markdown:
            raise PluginError(f"docs/{name} must contain the line {PLACEHOLDER}.")
        markdown = markdown.replace(PLACEHOLDER, REFERENCE_BUILDERS[name]())
    # The links follow the repository's layout, but on the site all pages are in one directory.
    prefix = "docs/" if name in TOP_LEVEL_PAGES else "../"
    return markdown.replace(f"]({prefix}", "](")
