"""Object storage and the shared cache. Nothing here imports torch."""
