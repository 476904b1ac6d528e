"""The tables of a tier's index. Triggers keep the totals and the list of changes in step.

An index can always be made again from its tier. Workers of two releases may share one, so a schema
that does more than add tables and triggers takes another `FILE_PREFIX`.
"""

FILE_PREFIX = "index2-"

RETAINED_RANK = 1 << 61
"""A retained tail has this much more than its rank in `retained`, so it comes after all others."""

SCHEMA = f"""
CREATE TABLE IF NOT EXISTS entries (
    name TEXT NOT NULL UNIQUE, size INTEGER, stop INTEGER, codec TEXT, parent TEXT, created REAL,
    tenant INTEGER, model INTEGER, layout INTEGER, handle INTEGER, hint BLOB, tokens INTEGER,
    added INTEGER, rank INTEGER, returned INTEGER, pins INTEGER
);
CREATE TABLE IF NOT EXISTS notes (entry INTEGER PRIMARY KEY, note BLOB);
CREATE TABLE IF NOT EXISTS pages (number INTEGER PRIMARY KEY, entry INTEGER);
CREATE INDEX IF NOT EXISTS by_entry ON pages (entry);
CREATE INDEX IF NOT EXISTS by_parent ON entries (parent);
CREATE INDEX IF NOT EXISTS by_handle ON entries (handle);

CREATE TABLE IF NOT EXISTS state (
    clock INTEGER, used INTEGER, entries INTEGER, next_scan REAL, is_scanning INTEGER,
    knows_pins INTEGER
);
INSERT INTO state SELECT 0, 0, 0, 0, 1, 0 WHERE NOT EXISTS (SELECT 1 FROM state);
CREATE TABLE IF NOT EXISTS tenants (tenant INTEGER PRIMARY KEY, used INTEGER);
CREATE TABLE IF NOT EXISTS ghosts (name TEXT UNIQUE, returned INTEGER, clock INTEGER);
-- Only workers of the last release, which may share this index, read `is_held`.
CREATE TABLE IF NOT EXISTS changes (
    number INTEGER PRIMARY KEY, hint BLOB, layout INTEGER, is_held INTEGER
);
CREATE TABLE IF NOT EXISTS pins (pin TEXT PRIMARY KEY, version REAL);
CREATE TABLE IF NOT EXISTS pinned (name TEXT, pin TEXT, PRIMARY KEY (name, pin)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_pin ON pinned (pin);

CREATE TRIGGER IF NOT EXISTS on_add AFTER INSERT ON entries BEGIN
    UPDATE state SET used = used + new.size, entries = entries + 1;
    INSERT INTO tenants SELECT new.tenant, new.size WHERE new.tenant IS NOT NULL
        ON CONFLICT (tenant) DO UPDATE SET used = used + new.size;
    INSERT INTO changes VALUES (NULL, new.hint, new.layout, new.codec != 'int8');
END;
CREATE TRIGGER IF NOT EXISTS on_rewrite AFTER UPDATE OF size ON entries BEGIN
    UPDATE state SET used = used + new.size - old.size;
    UPDATE tenants SET used = used + new.size - old.size WHERE tenant = new.tenant;
    DELETE FROM pages WHERE entry = old.rowid;
    INSERT INTO changes VALUES (NULL, new.hint, new.layout, new.codec != 'int8');
END;
CREATE TRIGGER IF NOT EXISTS on_remove AFTER DELETE ON entries BEGIN
    UPDATE state SET used = used - old.size, entries = entries - 1;
    UPDATE tenants SET used = used - old.size WHERE tenant = old.tenant;
    DELETE FROM notes WHERE entry = old.rowid;
    DELETE FROM pages WHERE entry = old.rowid;
    INSERT INTO changes VALUES (NULL, old.hint, old.layout, 0);
END;
CREATE TRIGGER IF NOT EXISTS on_pin AFTER INSERT ON pinned BEGIN
    UPDATE entries SET pins = pins + 1 WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS on_unpin AFTER DELETE ON pinned BEGIN
    UPDATE entries SET pins = pins - 1 WHERE name = old.name;
END;

-- Only a tail can be evicted: an entry that has no pin, and that no other follows.
CREATE VIEW IF NOT EXISTS childless AS SELECT name, tenant, rank, stop FROM entries AS each
    WHERE pins = 0 AND NOT EXISTS (SELECT 1 FROM entries WHERE parent = each.name);
CREATE TABLE IF NOT EXISTS tails (
    name TEXT PRIMARY KEY, tenant INTEGER, rank INTEGER, stop INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS coldest ON tails (rank, stop DESC);
CREATE INDEX IF NOT EXISTS coldest_by_tenant ON tails (tenant, rank, stop DESC)
    WHERE tenant IS NOT NULL;
-- An index from before this table gets its tails, in one pass along the names and the parents.
INSERT INTO tails SELECT * FROM childless
    WHERE name IN (
        SELECT name FROM entries EXCEPT SELECT parent FROM entries
        ORDER BY 1 LIMIT CASE WHEN EXISTS (SELECT 1 FROM tails) THEN 0 ELSE 1 << 62 END
    );

CREATE TRIGGER IF NOT EXISTS tails_on_add AFTER INSERT ON entries BEGIN
    DELETE FROM tails WHERE name = new.parent;
    INSERT INTO tails SELECT * FROM childless WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS tails_on_remove AFTER DELETE ON entries BEGIN
    DELETE FROM tails WHERE name = old.name;
    INSERT INTO tails SELECT * FROM childless WHERE name = old.parent;
END;
CREATE TRIGGER IF NOT EXISTS tails_on_rank AFTER UPDATE OF rank ON entries BEGIN
    UPDATE tails SET rank = new.rank WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS tails_on_pin AFTER UPDATE OF pins ON entries BEGIN
    DELETE FROM tails WHERE name = new.name;
    INSERT INTO tails SELECT * FROM childless WHERE name = new.name;
END;

-- When the prefix that ends with an entry was last used, on any host.
CREATE TABLE IF NOT EXISTS uses (name TEXT PRIMARY KEY, time REAL, returned INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_time ON uses (time);
CREATE TRIGGER IF NOT EXISTS uses_on_remove AFTER DELETE ON entries BEGIN
    DELETE FROM uses WHERE name = old.name;
END;

-- Each worker follows the changes, and so learns what the others have used.
CREATE INDEX IF NOT EXISTS by_hint ON entries (hint);
CREATE TRIGGER IF NOT EXISTS on_use AFTER INSERT ON uses BEGIN
    INSERT INTO changes SELECT NULL, hint, layout, codec != 'int8' FROM entries
        WHERE name = new.name;
END;

-- A use ranks only the end of its prefix, and each entry hands that rank on when it goes.
CREATE TRIGGER IF NOT EXISTS rank_on_remove AFTER DELETE ON entries BEGIN
    UPDATE entries SET rank = old.rank WHERE name = old.parent AND rank < old.rank;
END;

-- Retention, which retention.py explains. In these tables the tenant 0 is none.
CREATE TABLE IF NOT EXISTS wishes (
    id INTEGER PRIMARY KEY, session INTEGER, tenant INTEGER, salt INTEGER, prefix INTEGER,
    made REAL, expires REAL, UNIQUE (session, tenant, salt, prefix)
);
CREATE INDEX IF NOT EXISTS by_expiry ON wishes (expires);
CREATE INDEX IF NOT EXISTS oldest_by_tenant ON wishes (tenant, made);
CREATE TABLE IF NOT EXISTS anchors (
    wish INTEGER, name TEXT, PRIMARY KEY (wish, name)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_anchor ON anchors (name);
-- An entry that has gone from the midst of a prefix keeps its row, without a size.
CREATE TABLE IF NOT EXISTS retained (
    name TEXT PRIMARY KEY, parent TEXT, tenant INTEGER, size INTEGER, rank INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS retained_by_parent ON retained (parent);
CREATE TABLE IF NOT EXISTS retainers (tenant INTEGER PRIMARY KEY, used INTEGER, wishes INTEGER);

CREATE TRIGGER IF NOT EXISTS on_wish AFTER INSERT ON wishes BEGIN
    INSERT INTO retainers VALUES (new.tenant, 0, 1)
        ON CONFLICT (tenant) DO UPDATE SET wishes = wishes + 1;
END;
CREATE TRIGGER IF NOT EXISTS on_wish_end AFTER DELETE ON wishes BEGIN
    UPDATE retainers SET wishes = wishes - 1 WHERE tenant = old.tenant;
    DELETE FROM retainers WHERE tenant = old.tenant AND wishes = 0;
END;
CREATE TRIGGER IF NOT EXISTS on_retain AFTER INSERT ON retained BEGIN
    UPDATE retainers SET used = used + new.size WHERE tenant = new.tenant;
    UPDATE tails SET rank = {RETAINED_RANK} + new.rank WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS on_retained_change AFTER UPDATE ON retained BEGIN
    UPDATE retainers SET used = used + IFNULL(new.size, 0) - IFNULL(old.size, 0)
        WHERE tenant = new.tenant;
    UPDATE tails SET rank = {RETAINED_RANK} + new.rank WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS on_release AFTER DELETE ON retained BEGIN
    UPDATE retainers SET used = used - IFNULL(old.size, 0) WHERE tenant = old.tenant;
    UPDATE tails SET rank = (SELECT rank FROM entries WHERE name = old.name) WHERE name = old.name;
END;

CREATE TRIGGER IF NOT EXISTS retained_on_add AFTER INSERT ON entries BEGIN
    UPDATE retained SET size = new.size WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS retained_on_rewrite AFTER UPDATE OF size ON entries BEGIN
    UPDATE retained SET size = new.size WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS retained_on_remove AFTER DELETE ON entries
WHEN EXISTS (SELECT 1 FROM retained WHERE name = old.name) BEGIN
    UPDATE retained SET size = NULL WHERE name = old.name;
    UPDATE retained SET rank = MAX(rank, (SELECT rank FROM retained WHERE name = old.name))
        WHERE name = old.parent;
END;
CREATE TRIGGER IF NOT EXISTS retained_on_tail AFTER INSERT ON tails
WHEN EXISTS (SELECT 1 FROM retained WHERE name = new.name) BEGIN
    UPDATE tails SET rank = {RETAINED_RANK} + (SELECT rank FROM retained WHERE name = new.name)
        WHERE name = new.name;
END;
CREATE TRIGGER IF NOT EXISTS retained_on_rank AFTER UPDATE OF rank ON tails
WHEN new.rank < {RETAINED_RANK} AND EXISTS (SELECT 1 FROM retained WHERE name = new.name) BEGIN
    UPDATE tails SET rank = {RETAINED_RANK} + (SELECT rank FROM retained WHERE name = new.name)
        WHERE name = new.name;
END;
"""
