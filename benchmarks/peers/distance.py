"""A delaying relay in a process of its own, since TVM's client holds the GIL while it waits."""

import sys

from tests.support.relay import Relay

if __name__ == "__main__":
    with Relay(sys.argv[1], float(sys.argv[2])) as relay:
        print(relay.port, flush=True)
        sys.stdin.read()
