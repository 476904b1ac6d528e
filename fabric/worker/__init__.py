"""What every engine shares: joining a router, reporting, serving tickets."""
