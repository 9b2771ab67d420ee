"""Renders a template to one self-contained page. Everything put into it is escaped."""

import re
from pathlib import Path

import jinja2

from ..files import write_text

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    trim_blocks=True,
)


def write_page(path: Path, template: str | None = None, /, **values: object) -> None:
    """Renders a template to `path`. By default, the template has the same name as the page."""
    write_text(path, TEMPLATES.get_template(template or path.name).render(values))


def markdown_text(value: object) -> str:
    """Escapes whatever Markdown would read as a link, an image, a tag or emphasis.

    The result is escaped already, so a template must add `| safe` after this filter.
    """
    special = r"[^\w ,()/+%=?'\"-]|(?<![^\W_])_|_\Z"
    return re.sub(special, lambda match: f"&#{ord(match[0])};", str(value))


def number(value: float) -> str:
    if value % 1 == 0 or abs(value) > 1e4:
        return f"{value:,.0f}"
    return f"{value:.4g}" if abs(value) >= 0.01 else f"{value:.2g}"


TEMPLATES.filters |= {"number": number, "percent": "{:.0%}".format, "markdown_text": markdown_text}
