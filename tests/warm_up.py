"""The fork server imports this, so that each command finds these caches filled."""

from kindling_project.engine.commands import keys, overrides
from kindling_project.engine.reports.pages import TEMPLATES

for name in TEMPLATES.list_templates():
    TEMPLATES.get_template(name)
# Hydra looks for its plugins once, and its parsers get quicker as they run.
keys.check("train", [overrides.parse("+experiment=custom", False)])
