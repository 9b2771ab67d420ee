from . import harness  # noqa: F401  (it sets the environment before any library reads it)
