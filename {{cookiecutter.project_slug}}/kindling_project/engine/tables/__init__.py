"""Tables of features. Only a project with the tabular task has this folder."""

from .columns import TableColumns

__all__ = ["TableColumns"]
