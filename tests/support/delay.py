"""A link with a delay, for kernels without netem: delay.py MILLISECONDS NAME NAME.

It makes two interfaces, prints a line, and then carries each one's packets to the other.
"""

import collections
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUM_AND_SEGMENTATION = 0x01 | 0x02  # packets of 64 KiB, so that Python keeps up


def open_interface(name):
    handle = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(handle, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(handle, TUNSETOFFLOAD, CHECKSUM_AND_SEGMENTATION)
    return handle


def main():
    delay = float(sys.argv[1]) / 1000
    near, far = map(open_interface, sys.argv[2:])
    os.nice(-20)  # a link does not wait for a core
    print("ready", flush=True)
    under_way = collections.deque()
    while True:
        pause = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for source in select.select([near, far], [], [], pause)[0]:
            packet = os.read(source, 1 << 17)
            under_way.append((time.monotonic() + delay, far if source == near else near, packet))
        while under_way and under_way[0][0] <= time.monotonic():
            _, destination, packet = under_way.popleft()
            try:
                os.write(destination, packet)
            except OSError:  # that end is down
                continue


if __name__ == "__main__":
    main()
