"""A MkDocs hook that links each public name in the API pages to its own entry.

The docstrings can then name a function in plain backticks, and still read well in `help`.
"""

import re
from typing import Any

import optax_lamb

NAMES = "|".join(name for name in optax_lamb.__all__ if name != "ops")


def on_page_content(html: str, page: Any, **_: Any) -> str:
    def linked(found: re.Match[str]) -> str:
        link = f'<autoref identifier="optax_lamb.{found[1]}">{found[0]}</autoref>'
        return link if found[1] else found[0]

    # The first choice passes over what is already a link or a heading.
    pattern = rf"<(?:a |h\d).*?</(?:a|h\d)>|<code>({NAMES})</code>"
    is_reference = page.file.name.startswith("api-")
    return re.sub(pattern, linked, html, flags=re.DOTALL) if is_reference else html
