"""This project's data module, tasks and models. engine/ holds what they rely on."""
