"""A local worker's main program. It never imports the user's, so notebooks and unguarded scripts work."""

import os
import pickle
import sys
from queue import SimpleQueue
from threading import Thread

from convsmith.workers.tasks import Task, perform


def _listen(tasks: SimpleQueue[Task]) -> None:
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)  # the pipe closed, so the coordinator is gone, however it ended


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not get among the replies
    tasks: SimpleQueue[Task] = SimpleQueue()
    Thread(target=_listen, args=(tasks,), daemon=True).start()
    while True:
        pickle.dump(perform(tasks.get()), replies, protocol=5)
        replies.flush()


if __name__ == "__main__":
    main()
