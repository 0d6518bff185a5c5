"""Past one process: ranks that share a model, and replicas that share the requests. Only this package imports Ray."""
