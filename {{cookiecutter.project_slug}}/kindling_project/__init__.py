"""Data pipeline, models, tasks and run management. See docs/architecture.md."""
