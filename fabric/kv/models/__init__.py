"""What each family of models keeps for a sequence and weighs, read from `config.json` alone."""
