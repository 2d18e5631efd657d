"""Looks up which of a cluster's nodes serves each hash slot."""

from distlimit_async.backends.redis.routing.cluster import Ranges, read_slots
from distlimit_async.backends.redis.topology.directory import Directory
from distlimit_async.backends.redis.topology.sources import Source, ask_all, query


class ClusterLink(Directory):
    async def _find_view(self) -> Ranges:
        known = {address for _, _, address in self.view or ()}
        nodes = await self._keep_sources({*self.target.seeds, *known}, self._ask_slots)
        view: Ranges = (await ask_all(nodes, self.settings.timeout))[0]
        return view

    async def _ask_slots(self, source: Source) -> Ranges:
        return read_slots(await query(source.pool, "CLUSTER", "SLOTS"), source.address, self.target)
