"""Each model format has a module that loads, describes and runs its models. Only workers import those modules."""
