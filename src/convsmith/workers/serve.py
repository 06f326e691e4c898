"""A local worker's main program. It never imports the user's, so notebooks and unguarded scripts work."""

import os
import pickle
from queue import SimpleQueue
from threading import Thread
from typing import BinaryIO

from convsmith.workers.tasks import Task, perform


def _listen(source: BinaryIO, tasks: SimpleQueue[Task]) -> None:
    try:
        while True:
            tasks.put(pickle.load(source))
    finally:
        os._exit(0)  # the pipe closed, so the coordinator is gone, however it ended


def main() -> None:
    source, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # On Windows, a library that is loading looks at stdin, and would wait behind our read (numpy issue 24290).
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what libraries print must not get among the replies
    tasks: SimpleQueue[Task] = SimpleQueue()
    Thread(target=_listen, args=(source, tasks), daemon=True).start()
    while True:
        pickle.dump(perform(tasks.get()), replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    main()
