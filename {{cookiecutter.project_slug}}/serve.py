"""Answers requests over HTTP: python serve.py run_dir=DIR [host=127.0.0.1] [port=8000]"""

from kindling_project import engine

if __name__ == "__main__":
    engine.run_command("serve")
