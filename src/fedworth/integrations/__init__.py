"""Recording what already exists: Flower, NVFlare and folders of checkpoints."""
