"""A run's config and folder, and the objects that are built from them."""
