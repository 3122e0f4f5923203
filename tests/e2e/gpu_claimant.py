"""`polyrank`, with CPU replicas that reserve GPUs and are placed as if they used them."""

import sys
from dataclasses import replace

import polyrank
from cluster.serve import application


def as_if_on_gpus(function):
    def call(config, *rest):
        return function(replace(config, engine=replace(config.engine, device="cuda")), *rest)

    return call


if __name__ == "__main__":
    application.bundles = as_if_on_gpus(application.bundles)
    application._placement = as_if_on_gpus(application._placement)
    sys.exit(polyrank.main())
