"""--ray: engine replicas as a Ray Serve deployment. Ray reads its settings on import, so `session` imports it."""
