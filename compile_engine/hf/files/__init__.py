"""The files of a model or an adapter are found here, on disk or on the Hub, and pinned to one version."""
