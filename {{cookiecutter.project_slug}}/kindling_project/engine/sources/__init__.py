"""From a path to batches of rows. `locate` finds the parts, and `standard` reads them."""
