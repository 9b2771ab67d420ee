"""Serves a run over HTTP. It needs the extra `serve`."""
