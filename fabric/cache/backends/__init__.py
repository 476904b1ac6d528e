"""Where bytes are kept. `tier.py` is the interface, for plug-ins and for the four tiers here."""
