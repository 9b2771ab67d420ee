"""Boxes and their annotation formats."""
