"""What every layer may use: errors, sizes, addresses."""
