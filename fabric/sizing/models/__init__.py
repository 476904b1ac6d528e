"""What each family of models keeps for a sequence and weighs, read from `config.json` alone.

Start at `geometry.py`. `families.py` says which function of `decoders.py` or `hybrids.py` lays out
a family's layers, and those are built from `attention.py` and `recurrent.py`.
"""
