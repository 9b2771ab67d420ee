"""Renders a template to one self-contained page. Everything put into it is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from ..files import write_text


def write_page(path: Path, **values: Any) -> None:
    """The template has the page's own name."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["number"] = lambda v: (
        f"{v:,.0f}" if v % 1 == 0 or abs(v) > 1e4 else f"{v:.4g}"
    )
    write_text(path, environment.get_template(path.name).render(values))


def picture(pixels: np.ndarray) -> str:
    """uint8 [height, width, 3] as a data address."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((160, 160))
    image.save(buffer, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
