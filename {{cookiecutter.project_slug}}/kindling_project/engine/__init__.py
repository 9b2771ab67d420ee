"""The part of the project that is the same in every project."""
