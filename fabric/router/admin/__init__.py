"""What operators use to see and control a cluster."""
