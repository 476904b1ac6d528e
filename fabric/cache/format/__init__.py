"""All that the stored format fixes. docs/cache-format.md specifies it.

`chunks.py` says what an entry is: its key, its label and how its KV is arranged. `sealing.py` turns
that into encrypted bytes, and `codecs.py` compresses them.
"""
