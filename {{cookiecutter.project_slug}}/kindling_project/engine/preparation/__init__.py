"""All that happens before training. Start at prepare.py."""
