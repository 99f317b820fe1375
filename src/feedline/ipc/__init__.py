"""Messages between the user's process and a worker: tasks go out, and batches come back.

From the top down:

- `connection.py`: a `Connection` sends a small tag and a value, and decides where the value's bytes go.
- `codec.py` splits a value into a pickle and its arrays.
- `buffers.py` recycles the shared buffers in which large arrays travel. It has the theory of who owns one when.
- `channel.py` cuts a socket's stream into frames, and passes descriptors.
- `memory.py` makes and maps shared memory on each system.

A large batch is written once, by the collator, straight into memory that both processes have mapped. The socket carries
only the number of that buffer, and the consumer gets a NumPy view of it.
"""
