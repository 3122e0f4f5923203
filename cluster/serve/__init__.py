"""The Ray Serve deployments and Ray actors. This is the only package that imports Ray."""
