"""The state dir: the catalogue and the adapters' files. Several clusters may share one."""
