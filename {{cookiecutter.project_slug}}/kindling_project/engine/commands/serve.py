"""Implements serve.py, which answers requests with a run's model."""

import importlib.util
import socket

from ..errors import UserError
from ..runs import devices
from ..runs.raw_config import RawConfig
from ..runs.trained import TrainedModel
from ..terminal import say


def serve(config: RawConfig) -> None:
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise UserError("Serving needs libraries: pip install -e '.[serve]'")
    import uvicorn

    from ..serving.app import make_app
    from ..serving.predictor import Predictor

    if devices.settle(config["trainer"], launched=False) > 1:
        raise UserError("A server uses one device. Start one for each, as in trainer.devices=[1].")
    model = TrainedModel(
        config["run_dir"],
        config["trainer"],
        config["bfloat16"],
        config,
        checkpoint=config["checkpoint"],
    )
    limits = config["max_rows"], int(config["max_megabytes"] * 1e6)
    app = make_app(Predictor(model), model.run.path.absolute().name, *limits)
    host = str(config["host"])
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, config["port"]), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}:{config['port']}: {error}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    say(f"Serving at http://{host}:{listener.getsockname()[1]}/predict. /docs describes it.")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
