"""Sharing a bounded number of sessions between threads."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class SessionPool[Session]:
    """At most `size` sessions, each opened when it is first needed."""

    def __init__(self, open_session: Callable[[], Session], size: int) -> None:
        self.size = size
        self._open_session = open_session
        self._turnstile = threading.Lock()
        """Without it, a looping thread takes its session back before a waiter wakes."""
        self.clear()

    def run_with_session(self, task: Callable[[Session], None]) -> None:
        """Wait for a session, and call `task` with it."""
        acquired_sessions: list[Session | None] = []
        try:
            with self._turnstile:
                # One bytecode, so that a KeyboardInterrupt cannot come between get and append.
                acquired_sessions += map(SimpleQueue.get, [self._idle_sessions])
            if (session := acquired_sessions[0]) is None:
                session = acquired_sessions[0] = self._open_session()
            task(session)
        finally:
            if acquired_sessions:
                self._idle_sessions.put(acquired_sessions[0])

    def clear(self) -> None:
        """Drop the sessions. None may be in use."""
        self._idle_sessions: SimpleQueue[Session | None] = SimpleQueue()
        for _ in range(self.size):
            self._idle_sessions.put(None)
