"""`kvfabric bench router`: what a router costs, in front of workers that cost nothing."""
