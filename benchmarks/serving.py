"""serve.py beside a FastAPI handler around a transformers pipeline: python serving.py DATA

Each of 32 clients sends one of banking77's texts at a time, over a connection of its own.
"""

import asyncio
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import pandas as pd
from common import ENVIRONMENT, PROJECT, header, row, script

CLIENTS = 32
REQUESTS = 1500


def usual_server() -> None:
    import uvicorn
    from fastapi import FastAPI
    from transformers import pipeline

    app, classify = FastAPI(), pipeline("text-classification", "exported")

    @app.post("/predict")
    def predict(body: dict[str, Any]) -> dict[str, Any]:
        return {"predictions": classify([own["text"] for own in body["rows"]])}

    listener = socket.create_server(("127.0.0.1", 0))
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


async def latencies(address: str, texts: list[str]) -> list[float]:
    seconds = []

    async def client() -> None:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            while texts:
                start, body = time.perf_counter(), {"rows": [{"text": texts.pop()}]}
                async with session.post(f"{address}/predict", json=body) as response:
                    assert not (await response.json())["predictions"][0].get("error")
                seconds.append(time.perf_counter() - start)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return seconds


def measure(name: str, folder: Path, texts: list[str], *arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            lines = (re.search(r"http://[\d.:]+", line) for line in server.stdout or ())
            address = next(filter(None, lines))[0]
            asyncio.run(latencies(address, texts[:100]))
            start = time.perf_counter()
            seconds = asyncio.run(latencies(address, texts[100 : 100 + REQUESTS]))
            rate = REQUESTS / (time.perf_counter() - start)
        finally:
            server.kill()
    row(name, f"{rate:.0f}", *(f"{1000 * n:.0f}" for n in np.quantile(seconds, [0.5, 0.99])))


def main(data: str) -> None:
    path = Path(data).absolute() / "banking77/test.csv"
    texts = pd.read_csv(path)["text"].sample(frac=1, random_state=0).tolist()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = (f"data.path={path}", "data.columns.label=category", "trainer.max_steps=2")
        script(folder, "train", "+experiment=text_classification", "run_dir=run", *settings)
        script(folder, "export", "run_dir=run", "output=exported")
        header("Server", "Requests a second", "Median, ms", "99th percentile, ms")
        measure("serve.py", folder, texts, PROJECT / "serve.py", "run_dir=run", "port=0")
        measure("A handler around a pipeline", folder, texts, Path(__file__).absolute(), "--usual")


if __name__ == "__main__":
    usual_server() if sys.argv[1] == "--usual" else main(sys.argv[1])
