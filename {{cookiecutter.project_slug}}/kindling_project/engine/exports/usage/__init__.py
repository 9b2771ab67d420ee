"""Code that export.py copies beside a model. It must not import the rest of this project."""
