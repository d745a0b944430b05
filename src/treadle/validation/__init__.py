"""Reading what a model wrote as a type or by a schema: its answers, and the arguments of its calls."""
