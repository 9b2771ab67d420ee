"""Renders a template to one self-contained page. Everything put into it is escaped."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from ..files import write_text


def write_page(path: Path, template: str | None = None, /, **values: Any) -> None:
    """By default, the template has the page's own name."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["number"] = number
    write_text(path, environment.get_template(template or path.name).render(values))


def number(value: float) -> str:
    if value % 1 == 0 or abs(value) > 1e4:
        return f"{value:,.0f}"
    return f"{value:.4g}" if abs(value) >= 0.01 else f"{value:.2g}"


def figure(pixels: np.ndarray, boxes: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
    """What the templates' `image` takes. A box has `corners`, a `label` and a `kind`."""
    height, width = pixels.shape[:2]
    address = picture(pixels, 512 if boxes else 160)
    return {"address": address, "width": width, "height": height, "boxes": boxes}


def picture(pixels: np.ndarray, side: int = 160) -> str:
    """uint8 [height, width, 3] as a data address."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
