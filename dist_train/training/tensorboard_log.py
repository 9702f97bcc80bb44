"""A run's metrics as TensorBoard events."""

import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dist_train.training.trackers import scalars


class TensorBoardLog:
    """Not a SummaryWriter, whose thread would be running while the process forks loader workers."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"events.out.tfevents.{time.time_ns()}.{socket.gethostname()}"

    def append(self, rows: list[dict[str, Any]]) -> None:
        events = []
        if not self.path.exists():
            self.path.parent.mkdir(exist_ok=True)
            # The start makes TensorBoard drop what a crashed job logged from this step on.
            start = Event(step=rows[0]["step"], session_log=SessionLog(status=SessionLog.START))
            events = [Event(file_version="brain.Event:2"), start]
        for row in rows:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(row).items()]
            events.append(Event(step=row["step"], summary=Summary(value=values)))
        with self.path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())
