"""Which of a tier's entries are retained, and for whom. The tables are in `schema.py`.

A wish names only the ends of its prefix, its anchors: the last chunk, and the last piece of each
checkpoint. An entry is retained while it is an anchor, or a retained entry follows it. So a turn
that extends a session marks only what it has added, and a shared head is counted once.
"""

import json
import math
import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from kvfabric.control.routing import Retention

LONGEST_S = 24 * 3600.0
RETAINED_SHARE = 7 / 8
"""Beyond this share of a tier or a quota, retention is no priority. Others need some room too."""
MOST_WISHES = 200_000
EXPIRED_AT_A_TIME = 2
"""Each wish and each eviction ends this many expired wishes, so that no call ends thousands."""
_SMALL_SUBTREE = 1000
_WISHES_TRIED = 16
_REMEMBERED_RELEASE_S = 120.0
"""An earlier wish may still be waiting for its writes, and must not undo a release."""

WHOLE_SESSION, _RELEASE = -1, -2
"""A wish is for one prefix, which has a number of its own, or else is one of these."""

_OF_WISHER = "(session, tenant, salt) = (?, ?, ?)"
_IS_ANCHOR = "EXISTS (SELECT 1 FROM anchors WHERE name = each.name)"
_BELOW = """WITH RECURSIVE below (name) AS (
    SELECT name FROM retained WHERE name = ?1
    UNION SELECT retained.name FROM below CROSS JOIN retained ON parent = below.name LIMIT ?2
)"""
_FOLLOWERS = "SELECT 1 FROM retained WHERE parent = each.name"


class Effect(Enum):
    """What a wish does with the KV that its session has retained so far."""

    OWN_TIME = "own time"
    """Nothing. Subagents share a session, and whole applications share a `prompt_cache_key`."""
    EXTEND = "extend"
    """All of it stays retained together, and the later of the two expiries counts."""
    DELETE = "delete"
    """It is released, and deleted as far as nothing else needs it."""


class Wish(NamedTuple):
    """A request's `Retention`, from the moment when its seconds begin to count."""

    session: str | None
    seconds: float
    made: float
    effect: Effect = Effect.OWN_TIME

    @classmethod
    def of(cls, retention: Retention, effect: Effect = Effect.OWN_TIME) -> "Wish":
        """Date a retention now."""
        return cls(retention.session, min(retention.seconds, LONGEST_S), time.time(), effect)


class Wisher(NamedTuple):
    """A session in the index's numbers, where 0 is no tenant. In a search, None selects all."""

    session: int
    """It is 0 for a wish that names no session."""
    tenant: int | None
    salt: int | None


class RetainedEntries:
    """The retention in one index. Any thread may use it, and changes need the index's transaction.

    `run` runs a query there, and returns its rows.
    """

    def __init__(self, run: Callable[[str, Any], list[Any]]) -> None:
        self._run = run

    # ---- looking ----

    def bytes_of(self, tenant: int | None) -> int:
        """Count one tenant's retained bytes, or those of all."""
        query = "SELECT TOTAL(used) FROM retainers"
        if tenant is None:
            return int(self._run(query, [])[0][0])
        return int(self._run(f"{query} WHERE tenant = ?", [tenant])[0][0])

    def tenants(self) -> list[int | None]:
        """Return the tenants that retain something, the one with the most bytes first."""
        query = "SELECT tenant FROM retainers WHERE used > 0 ORDER BY used DESC"
        return [tenant or None for (tenant,) in self._run(query, [])]

    def seconds_left(self, name: str) -> float | None:
        """Return how long the prefix that ends with an entry stays retained, at the least."""
        query = f"""{_BELOW} SELECT COUNT(*), MAX((
            SELECT MAX(expires) FROM anchors CROSS JOIN wishes ON id = wish
            WHERE anchors.name = below.name
        )) FROM below"""
        ((count, expires),) = self._run(query, [name, _SMALL_SUBTREE])
        if count == _SMALL_SUBTREE:
            expires = self._last_expiry_under(name) or expires
        left: float = (expires or 0) - time.time()
        return left if left > 0 else None

    def _last_expiry_under(self, head: str) -> float | None:
        """Many sessions continue this head, so one of those that expire last probably does."""
        latest = """SELECT expires, id FROM wishes WHERE (expires, id) < (?2, ?3)
            AND +tenant = (SELECT tenant FROM retained WHERE name = ?1)
            ORDER BY expires DESC, id DESC LIMIT 1"""
        continues = """WITH RECURSIVE above (name) AS (
            SELECT name FROM anchors WHERE wish = ?
            UNION SELECT parent FROM above CROSS JOIN retained USING (name)
        ) SELECT 1 FROM above WHERE name = ? LIMIT 1"""
        expires, number = math.inf, 0
        for _ in range(_WISHES_TRIED):
            rows = self._run(latest, [head, expires, number])
            if not rows:
                break
            ((expires, number),) = rows
            if self._run(continues, [number, head]):
                return float(expires)
        return None

    def wishers(self, like: Wisher) -> list[Wisher]:
        """Return the selected sessions that have a wish."""
        query = """SELECT DISTINCT session, tenant, salt FROM wishes WHERE session = ?1
            AND (?2 IS NULL OR tenant = ?2) AND (?3 IS NULL OR salt = ?3)"""
        return list(map(Wisher._make, self._run(query, like)))

    # ---- changing ----

    def grant(
        self, wisher: Wisher, prefix: int, wish: Wish, anchors: Sequence[str], rank: int
    ) -> None:
        """Retain the prefixes that end with the anchors. The lowest `rank` is evicted first."""
        self.end_expired(EXPIRED_AT_A_TIME)
        released = f"SELECT 1 FROM wishes WHERE {_OF_WISHER} AND prefix = ? AND made > ?"
        if self._run(released, [*wisher, _RELEASE, wish.made]):
            return
        expires = wish.made + wish.seconds
        number, had_expired = self._date(wisher, prefix, wish.made, expires)
        earlier = self._take_anchors(number) if had_expired else []
        if wisher.session:
            earlier += self._drop(self._turns_before(wisher, number, anchors[0], expires))
        for name in anchors:
            self._run("INSERT OR IGNORE INTO anchors VALUES (?, ?)", [number, name])
            self._mark(name, rank)
        self._unmark(earlier)
        self._keep_wishes_bounded()

    def release(self, wisher: Wisher, made: float) -> list[str]:
        """End a session's wishes. It returns the entries that go free, each before its parent."""
        query = f"SELECT id FROM wishes WHERE {_OF_WISHER} AND made <= ?"
        released = self._unmark(self._drop(self._run(query, [*wisher, made])))
        self._date(wisher, _RELEASE, made, made + _REMEMBERED_RELEASE_S)
        self._keep_wishes_bounded()
        return released

    def release_prefix(self, names: Sequence[str]) -> None:
        """End the wishes without a session that end within a prefix, or in its only continuation.

        Where several continue it, it is a head that they share, and not their earlier turn.
        """
        query = """WITH RECURSIVE alone (name) AS (
            SELECT ?1
            UNION SELECT retained.name FROM alone CROSS JOIN retained ON parent = alone.name
            WHERE (SELECT COUNT(*) FROM (
                SELECT 1 FROM retained WHERE parent = alone.name LIMIT 2
            )) = 1
        ) SELECT DISTINCT wish FROM (SELECT name FROM alone UNION SELECT value FROM json_each(?2))
            CROSS JOIN anchors USING (name) CROSS JOIN wishes ON id = wish WHERE session = 0"""
        if names:
            self._unmark(self._drop(self._run(query, [names[-1], json.dumps(names)])))

    def _date(self, wisher: Wisher, prefix: int, made: float, expires: float) -> tuple[int, bool]:
        """Make or renew a wish. Return its id, and whether its time had run out."""
        self._run("INSERT OR IGNORE INTO wishes VALUES (NULL, ?, ?, ?, ?, 0, 0)", [*wisher, prefix])
        query = f"SELECT id, expires FROM wishes WHERE {_OF_WISHER} AND prefix = ?"
        ((number, expired),) = self._run(query, [*wisher, prefix])
        renew = "UPDATE wishes SET made = MAX(made, ?), expires = MAX(expires, ?) WHERE id = ?"
        self._run(renew, [made, expires, number])
        return number, 0 < expired <= made

    def _turns_before(self, wisher: Wisher, own: int, anchor: str, expires: float) -> list[Any]:
        """Find the session's wishes that a new one continues and outlasts. It needs no more."""
        query = f"""WITH RECURSIVE above (name) AS (
            SELECT ? UNION SELECT parent FROM above CROSS JOIN entries USING (name)
            WHERE NOT EXISTS (SELECT 1 FROM retained WHERE retained.name = above.name)
        ) SELECT wish FROM above CROSS JOIN anchors USING (name) CROSS JOIN wishes ON id = wish
            WHERE {_OF_WISHER} AND prefix >= 0 AND id != ? AND expires <= ?"""
        return self._run(query, [anchor, *wisher, own, expires])

    def _drop(self, wishes: list[Any]) -> list[str]:
        """Delete the wishes whose ids are in those rows, and return their anchors."""
        anchors = []
        for (number,) in wishes:
            anchors += self._take_anchors(number)
            self._run("DELETE FROM wishes WHERE id = ?", [number])
        return anchors

    def _take_anchors(self, number: int) -> list[str]:
        rows = self._run("SELECT name FROM anchors WHERE wish = ?", [number])
        self._run("DELETE FROM anchors WHERE wish = ?", [number])
        return [name for (name,) in rows]

    def _mark(self, anchor: str, rank: int) -> None:
        """Retain an entry and those before it, up to the first that is retained already."""
        query = """WITH RECURSIVE above (name) AS (
            SELECT ?1 UNION SELECT parent FROM above CROSS JOIN entries USING (name)
            WHERE NOT EXISTS (SELECT 1 FROM retained WHERE name = entries.parent)
        ) INSERT INTO retained SELECT name, parent, IFNULL(tenant, 0), size, ?2
            FROM above CROSS JOIN entries USING (name) WHERE true
            ON CONFLICT (name) DO UPDATE SET rank = ?2"""
        self._run(query, [anchor, rank])

    def _unmark(self, former_anchors: list[str]) -> list[str]:
        """Release each entry and those before it, up to the first that something else retains."""
        query = f"""WITH RECURSIVE loose (name, parent) AS (
            SELECT name, parent FROM retained AS each
            WHERE name = ? AND NOT {_IS_ANCHOR} AND NOT EXISTS ({_FOLLOWERS})
            UNION SELECT each.name, each.parent
            FROM loose CROSS JOIN retained AS each ON each.name = loose.parent
            WHERE NOT {_IS_ANCHOR} AND NOT EXISTS ({_FOLLOWERS} AND name != loose.name)
        ) SELECT name FROM loose"""
        delete = "DELETE FROM retained WHERE name IN (SELECT value FROM json_each(?))"
        released = []
        for anchor in former_anchors:
            if names := [name for (name,) in self._run(query, [anchor])]:
                self._run(delete, [json.dumps(names)])
                released += names
        return released

    def end_expired(self, most: int) -> bool:
        """End up to that many wishes whose time has run out. Tell whether there were any."""
        query = "SELECT id FROM wishes WHERE expires <= ? ORDER BY expires LIMIT ?"
        expired = self._run(query, [time.time(), most])
        self._unmark(self._drop(expired))
        return bool(expired)

    def _keep_wishes_bounded(self) -> None:
        """End the oldest wish of the tenant that has the most, if there are too many in all."""
        if self._run("SELECT TOTAL(wishes) FROM retainers", [])[0][0] > MOST_WISHES:
            query = """SELECT id FROM wishes
                WHERE tenant = (SELECT tenant FROM retainers ORDER BY wishes DESC LIMIT 1)
                ORDER BY made LIMIT 1"""
            self._unmark(self._drop(self._run(query, [])))

    def on_removed(self, names: Sequence[str]) -> None:
        """Move the anchors of entries that have gone to the last one that is left before them."""
        gone = f"""SELECT parent FROM retained AS each
            WHERE name = ? AND size IS NULL AND NOT EXISTS ({_FOLLOWERS})"""
        move = """UPDATE OR IGNORE anchors SET name = ?2
            WHERE name = ?1 AND EXISTS (SELECT 1 FROM retained WHERE name = ?2)"""
        listed = "SELECT name FROM json_each(?) CROSS JOIN retained ON name = value"
        for (name,) in self._run(listed, [json.dumps(names)]):
            while rows := self._run(gone, [name]):
                ((parent,),) = rows
                self._run(move, [name, parent])
                self._run("DELETE FROM anchors WHERE name = ?", [name])
                self._run("DELETE FROM retained WHERE name = ?", [name])
                name = parent
