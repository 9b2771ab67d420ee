"""Turns a path into batches of rows. `locate` finds the parts, and `standard` reads them."""
