"""Networks built from spaces, and their weights as flat vectors."""
