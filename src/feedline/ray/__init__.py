"""Workers on a Ray cluster: `fl.Loader(pipeline, workers=feedline.ray.Workers(n))`.

crew -- wire -- relay (one actor on each node) -- ordinary worker processes
  `---- pool -- broker (Ray's driver, in a process of its own) -- the cluster, or a local node
"""

from feedline.ray.workers import Workers

__all__ = ["Workers"]
