"""From what a caller asks for to a plan, and from the plan to arrays."""
