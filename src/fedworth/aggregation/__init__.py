"""What a server does with its clients' models. The rules are stored with a run, in `run.servers`."""
