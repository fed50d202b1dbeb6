"""Wire formats as plain data, shared by the server, batch files and clients."""
