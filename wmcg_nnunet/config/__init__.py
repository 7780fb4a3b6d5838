"""Settings, recipes, the catalog of trainers, and the network and reader that a configuration names."""
