"""Shell completion: scripts generated from the commands, and the search for adapters that they call back for."""
