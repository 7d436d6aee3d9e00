"""The settings: their schema, how they are read, and which combinations are refused. Loads no torch."""
