"""One `Span.Run` stream, with no chatter around it."""

from queue import SimpleQueue


class Stream:
    def __init__(self, stub, metadata=()):
        self._requests = SimpleQueue()
        self.replies = stub.Run(iter(self._requests.get, None), metadata=metadata, timeout=120)

    def send(self, message):
        self._requests.put(message)

    def call(self, message):
        self.send(message)
        return next(self.replies)

    def close(self):
        self._requests.put(None)
