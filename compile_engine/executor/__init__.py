"""Each rank has a worker. An executor reaches them: in this process, in local ones, or on Ray."""
