"""These parts handle connections and requests before any route sees them."""
