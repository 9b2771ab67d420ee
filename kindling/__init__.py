"""The `kindling` command: cookiecutter on the bundled template, with the same arguments."""

import sys
from pathlib import Path

from cookiecutter import cli


def main() -> None:
    package = Path(__file__).parent
    template = (
        package.parent if (package.parent / "cookiecutter.json").exists() else package / "template"
    )
    cli.main([str(template), *sys.argv[1:]], prog_name="kindling")
