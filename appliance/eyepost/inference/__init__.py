"""Running the networks: `Screener`, its backends, the worker process, the self-test and the installed bundles."""
