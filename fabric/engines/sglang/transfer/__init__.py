"""SGLang's prefill-decode transfer, over our lanes. `mount.py` puts `engine.py` in place."""
