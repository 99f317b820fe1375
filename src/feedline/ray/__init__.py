"""Workers on a Ray cluster: `fl.Loader(pipeline, workers=feedline.ray.Workers(n))`.

The workers are feedline's ordinary worker processes, run by the ordinary scheduler. Ray finds room for them, and
carries everything that crosses between machines, so feedline opens no port.

       the user's process         the broker process                     each node
    RayPool (pool.py)  <-------->  Relay (relay.py)  <------------>  Session (session.py)  <-->  worker processes
                  a local socket                     Ray's calls and     in the node's Actor (actor.py)
                  and shared memory                  object store

The broker (broker.py, started by client.py) is Ray's driver. It is a process of its own because Ray takes over a
driver's signals, and ends it when the cluster goes away. It reserves one placement group for each worker, and keeps
one actor on each node that has any. So a node's workers share one copy of the pipeline, and the loaders of a program
share the reservations. The actor runs none of the user's code, so it can always say where a worker died or is stuck.

A loader has a session in each actor that it uses. It sends the session *orders* (start a worker, run a task) and gets
*reports* back (an answer, a death, progress). Both are messages whose tag begins with a word for their kind, both
arrive in the order in which they were sent, and only the two ends unpickle the tasks and results in them.

Nothing in the user's process waits for Ray. If a call to a session fails or isn't answered in time, the relay reports
the session as lost, which is the death of its workers, and the scheduler runs their tasks again as after any death.
Sessions and workers have numbers that are never used again, so a late message is never taken for a successor's.
"""

from feedline.ray.workers import Workers

__all__ = ["Workers"]
