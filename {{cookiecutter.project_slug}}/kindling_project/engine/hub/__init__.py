"""Loads pretrained transformers models."""
