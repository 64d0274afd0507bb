"""The engine process. The server starts it with one argument: its socket's descriptor."""

import contextlib
import gc
import socket
import sys

from engine.channel import Channel
from engine.config import EngineConfig, StartupError
from engine.messages import Failed, Progress
from engine.startup import start_engine


def main(channel: Channel) -> None:
    [config] = channel.receive(wait=True)
    assert isinstance(config, EngineConfig)
    try:
        engine, ready = start_engine(config, lambda stage: channel.send(Progress(stage)))
    except StartupError as error:
        channel.send(Failed(str(error)))
        return
    gc.freeze()  # a full collection over torch's and Numba's objects would stall every stream
    channel.send(ready)
    engine.serve(channel)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main(Channel(socket.socket(fileno=int(sys.argv[1]))))
