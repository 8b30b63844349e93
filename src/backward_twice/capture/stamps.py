"""What we remember about a node.

A stamp lives in the node's own `metadata`. It dies with the node, so remembering keeps nothing
alive and needs no cleaning up.
"""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass
from typing import Any

from backward_twice.capture.data import Call, Graph, Name, Reuse, Saved, Site
from backward_twice.capture.private import sequences_of

KEY = "backward_twice"
MAX_UNCLAIMED = 100_000
_UNKNOWN = (None, None)
_ids = itertools.count()


@dataclass(slots=True, weakref_slot=True, eq=False)
class Stamp:
    id: int
    site: Site | None = None
    born: int | None = None
    saved: tuple[Saved, ...] | None = None
    names: tuple[Name, ...] = ()
    reuse: Reuse | None = None
    used_by: Call | None = None
    freed_by: Call | None = None
    freed_states: tuple[Graph, Graph] | None = None
    runs_twice: bool = False


class Origins(threading.local):
    """Who made the nodes that have no stamp yet, by sequence number, which is per thread.

    Stamping each node as it is made would touch all of a deep graph: see `walk.MAX_DEPTH`.
    """

    def __init__(self) -> None:
        self.unclaimed: dict[int, tuple[Site, int]] = {}

    def note(self, start: int, stop: int, site: Site, born: int) -> None:
        if stop - start == 1:
            self.unclaimed[start] = (site, born)
        else:
            self.unclaimed.update(dict.fromkeys(range(start, stop), (site, born)))
        if len(self.unclaimed) > MAX_UNCLAIMED:
            entries = list(self.unclaimed.items())
            self.unclaimed = dict(entries[: MAX_UNCLAIMED // 10] + entries[-MAX_UNCLAIMED // 2 :])

    def forget(self, start: int, recent: int) -> None:
        """Drop nodes that no backward came for, such as a metric's, but keep the set-up's."""
        self.unclaimed = {
            sequence: origin
            for sequence, origin in self.unclaimed.items()
            if origin[1] == start or origin[1] >= recent
        }


origins = Origins()


def stamps_of(nodes: list[Any]) -> list[Stamp]:
    claim, found = origins.unclaimed.pop, []
    for node, sequence in zip(nodes, sequences_of(nodes), strict=True):
        metadata = node.metadata
        if KEY in metadata:
            found.append(metadata[KEY])
        else:
            site, born = claim(sequence, _UNKNOWN)
            stamp = metadata[KEY] = Stamp(next(_ids), site, born)
            found.append(stamp)
    return found


def stamp_of(node: Any) -> Stamp:
    stamp: Stamp | None = node.metadata.get(KEY)
    return stamp or stamps_of([node])[0]
