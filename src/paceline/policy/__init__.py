"""All that acting needs: the pure `Policy`, the `Agent` that users call, and policy files."""
