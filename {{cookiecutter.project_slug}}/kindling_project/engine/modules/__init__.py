"""What every task and model shares."""
