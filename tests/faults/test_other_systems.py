"""Limits that other systems have. Those of macOS and of sandboxes are imitated."""

import errno
import os
import socket
import sys

import numpy as np
import pytest
from support import WINDOWS, one_pass

import feedline as fl
from feedline import linux
from feedline.ipc import memory
from feedline.ipc.channel import Channel

posix_only = pytest.mark.skipif(WINDOWS, reason="Windows has no Unix sockets")


def test_workers_see_no_gpu_on_rocm():
    assert one_pass(fl.source(["HIP_VISIBLE_DEVICES"]).map(os.getenv), workers=1) == ["-1"]


@posix_only
def test_a_message_fits_into_a_socket_that_began_small():
    near, far = socket.socketpair()
    with near, far:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 10)
        near.setblocking(False)
        channel = Channel(near)
        channel.put(bytes(100_000))
        channel.flush()
        assert not channel.backed_up


@posix_only
def test_a_descriptor_that_finds_no_room_is_sent_later(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMSGSIZE, "Message too long")

    sender, receiver = map(Channel, socket.socketpair())
    segment = memory.SharedMemory(5)
    segment.view[:] = b"hello"
    sender.put(b"tag", segment)
    with monkeypatch.context() as full_socket:
        full_socket.setattr(socket, "send_fds", refuse)
        sender.flush()
    assert sender.backed_up
    sender.flush()
    receiver.receive()
    [(payload, handle)] = receiver.frames()
    assert (payload, bytes(memory.attach(handle, 5))) == (b"tag", b"hello")
    memory.release(handle)
    sender.close()
    receiver.close()


@pytest.mark.skipif(not linux.AVAILABLE, reason="only Linux has memfd_create")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM])
def test_shared_memory_does_without_memfd_create(monkeypatch, code):
    def refuse():
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(linux, "memory_file", refuse)
    rows = np.arange(1 << 16).reshape(4, -1)
    assert one_pass(fl.source(range(4)).map(lambda row: int(rows[row, 0])), workers=1) == rows[:, 0].tolist()


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows charges a copy-on-write view in full")
def test_a_private_view_is_read_only_if_windows_can_not_afford_more(monkeypatch, caplog):
    segment = memory.SharedMemory(1 << 20)
    affordable = memory.attach(segment.handle, segment.size, private=True)
    affordable[0] = 1
    assert segment.view[0] == 0
    monkeypatch.setattr(memory, "_uncommitted_memory", lambda: 2 << 20)
    segment.view[1] = 7
    view = memory.attach(segment.handle, segment.size, private=True)
    assert (view.readonly, view[1]) == (True, 7)
    assert memory.address_of(view)
    assert "copy it first" in caplog.text
