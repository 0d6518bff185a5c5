"""An engine is a thread that runs the step loop. `client.py` is the interface that its callers see."""
