"""Off-policy evaluation: a policy's value from another's logs, with intervals."""
