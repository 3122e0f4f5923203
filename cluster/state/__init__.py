"""The state dir: durable storage for the adapter registry and the adapters' files.

It is a folder or a bucket, and several clusters may share one. `docs/state.md` lists its files.
"""
