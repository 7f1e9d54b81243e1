"""A MkDocs hook that adds the repository's top-level pages to the site, beside those in `docs/`."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

NAMES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files: Files, config: Any) -> Files:
    for name in NAMES:
        text = Path(config.config_file_path).with_name(name).read_text(encoding="utf-8")
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """On the site all pages share one folder, so links neither enter `docs/` nor leave it."""
    return re.sub(r"\]\((docs|\.\.)/", "](", markdown)
