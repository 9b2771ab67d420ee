"""A model that loads without the project: python export.py run_dir=DIR output=DIR [format=onnx]"""

from pathlib import Path

from kindling_project.engine.commands import cli
from kindling_project.engine.runs.config import Config


def export(config: Config) -> None:
    from kindling_project.engine.exports import exporting
    from kindling_project.engine.terminal import say

    output = Path(config["output"]).expanduser()
    format, difference = exporting.export(config["run_dir"], output, config["format"], config)
    say(f"Wrote {output} ({format}). Its outputs are within {difference:.1g} of the checkpoint's.")


if __name__ == "__main__":
    cli.main(export, "export", on_devices=False)
