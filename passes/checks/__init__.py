"""These checks refuse a graph that would be wrong on a flattened batch."""
