"""`kvfabric bench transfer` has every contender move the same pages, in processes of its own.

Start at `race.py`. A contender is one way to move pages: one of our lanes, another library (a
"peer"), or a bare loop that shows the machine's limit. Each contender runs in a source process and
a reader process. Both are a `SideRunner`, which the race drives through a `Side`.

`handoffs.py` is a second, smaller race, of whole handoffs whose copy takes almost no time.
"""
