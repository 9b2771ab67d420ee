"""The HTTP interface. While the model works, new requests gather, and form its next batch."""

import asyncio
import base64
import json
import math
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from starlette.datastructures import UploadFile

from ..errors import UserError
from ..runs.trained import Record
from .predictor import Predictor

#: A batch takes waiting requests until it has this many rows.
BATCH_ROWS = 256
#: While this many requests wait, further ones are refused.
MOST_WAITING = 1024


class Batcher:
    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.thread = ThreadPoolExecutor(1)
        self.waiting: list[tuple[list[Record], asyncio.Future[list[Record]]]] = []
        self.worker: asyncio.Task[None] | None = None

    async def predict(self, rows: list[Record]) -> list[Record]:
        if len(self.waiting) >= MOST_WAITING:
            raise HTTPException(503, "Too many requests are waiting. Try again later.")
        future = asyncio.get_running_loop().create_future()
        self.waiting.append((rows, future))
        if not self.worker or self.worker.done():
            self.worker = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        while self.waiting:
            batch = [self.waiting.pop(0)]
            while self.waiting and sum(len(rows) for rows, _ in batch) < BATCH_ROWS:
                batch.append(self.waiting.pop(0))
            requests = [rows for rows, _ in batch]
            results = await asyncio.wrap_future(self.thread.submit(self._answers, requests))
            for (_, future), result in zip(batch, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _answers(self, requests: list[list[Record]]) -> list[list[Record]]:
        """If a batch fails, it is tried in halves, until only the row at fault gets the error."""
        try:
            return self.predictor.predict(requests)
        except Exception as error:
            if len(requests) > 1:
                middle = len(requests) // 2
                return self._answers(requests[:middle]) + self._answers(requests[middle:])
            [rows] = requests
            source = self.predictor.source
            if len(rows) > 1 and not (source and source.request.needs_all_rows):
                alone = self._answers([[row] for row in rows])
                return [[own[0] | {"row": str(n)} for n, own in enumerate(alone)]]
            if not isinstance(error, UserError):
                traceback.print_exc()
            message = str(error) if isinstance(error, UserError) else "the model failed on it"
            return [[{"row": "0", "prediction": None, "error": message}]]


def make_app(predictor: Predictor, title: str, max_rows: int, max_bytes: int) -> FastAPI:
    app = FastAPI(title=title)
    batcher = Batcher(predictor)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/predict", openapi_extra=_description(predictor))
    async def predict(request: Request) -> Response:
        """Gives the columns of predict.py for each row. A faulty row has an `error`."""
        rows = await _read_rows(_limited(request, max_bytes))
        if len(rows) > max_rows:
            raise HTTPException(413, f"A request may have {max_rows:,} rows (max_rows).")
        answers = await batcher.predict(rows) if rows else []
        text = json.dumps({"predictions": _for_json(answers)}, default=str)
        return Response(text, media_type="application/json")

    return app


def _limited(request: Request, most: int) -> Request:
    """Refuses a large request by its header, or else as soon as too much of it has come."""
    refusal = HTTPException(413, f"A request may have {most / 1e6:g} MB (max_megabytes).")
    if int(request.headers.get("content-length", 0)) > most:
        raise refusal
    received = 0

    async def receive() -> Any:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > most:
            raise refusal
        return message

    return Request(request.scope, receive)


async def _read_rows(request: Request) -> list[Record]:
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        async with request.form() as form:
            cells = form.items()
            return [{k: await v.read() if isinstance(v, UploadFile) else v for k, v in cells}]
    try:
        rows = json.loads(await request.body())["rows"]
    except (ValueError, KeyError, TypeError, RecursionError):
        rows = None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise HTTPException(422, 'Send JSON such as {"rows": [{"column": "value"}]}.')
    return rows


def _for_json(value: Any) -> Any:
    """JSON has no NaN, so it becomes null. A file's bytes become base64."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _description(predictor: Predictor) -> dict[str, Any]:
    """Returns the OpenAPI schemas of a request and of its answer."""

    def row(file_format: str) -> dict[str, Any]:
        cells: dict[str, Any] = {name: {} for name in predictor.columns}
        cells |= {
            name: {"type": "string", "format": file_format} for name in predictor.file_columns
        }
        return {"type": "object", "properties": cells, "required": predictor.columns}

    def holding(name: str, item: dict[str, Any]) -> dict[str, Any]:
        items = {name: {"type": "array", "items": item}}
        return {"schema": {"type": "object", "properties": items, "required": [name]}}

    answer = {"type": "object", "properties": {name: {} for name in ("row", "prediction", "error")}}
    forms = {
        "application/json": holding("rows", row("byte")),
        "multipart/form-data": {"schema": row("binary")},
    }
    return {
        "requestBody": {"required": True, "content": forms},
        "responses": {"200": {"content": {"application/json": holding("predictions", answer)}}},
    }
