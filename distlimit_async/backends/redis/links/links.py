"""A backend's links to Redis: one for each event loop, and one for all of its blocking callers."""

from distlimit_async._core.forks import notice_fork, restart_after_fork
from distlimit_async.backends.per_loop import PerLoop
from distlimit_async.backends.redis.links.blocking import BlockingLink
from distlimit_async.backends.redis.links.on_loop import LoopLink
from distlimit_async.backends.redis.topology.cluster import ClusterLink
from distlimit_async.backends.redis.topology.sentinel import SentinelLink
from distlimit_async.backends.redis.transport.settings import Settings


class LoopLinks(PerLoop[LoopLink]):
    suspends = True

    def __init__(self, settings: Settings) -> None:
        def make() -> LoopLink:
            target = settings.target
            target.check_files()
            kind = SentinelLink if target.service else ClusterLink if target.seeds else LoopLink
            return kind(settings)

        super().__init__(make, "RedisBackend")
        self.settings = settings


class BlockingLinks:
    suspends = False

    def __init__(self, on_loops: LoopLinks) -> None:
        self.settings, self._on_loops = on_loops.settings, on_loops
        self._link = BlockingLink(self.settings, on_loops)
        restart_after_fork(self)

    def current(self) -> BlockingLink:
        notice_fork()
        return self._link

    def if_open(self) -> BlockingLink | None:
        return self._link if self.current().is_used else None

    def close(self) -> None:
        link, self._link = self.current(), BlockingLink(self.settings, self._on_loops)
        link.close()

    def _start_afresh(self) -> None:
        link, self._link = self._link, BlockingLink(self.settings, self._on_loops)
        for pipe in link.pipes.values():
            pipe.disown()

    def __del__(self) -> None:
        """The backend was dropped without being closed."""
        self._link.close_when_idle()
