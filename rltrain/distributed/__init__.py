"""Ray: where workers and engines run, and their stand-ins in the driver. Importing this package loads no Ray."""
