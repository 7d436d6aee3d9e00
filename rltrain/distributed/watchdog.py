"""Ends the processes that it is given once its standard input closes, as it does when its parent dies in any way.

Ray 2.61's agents outlive a driver that was killed by more than a minute.
"""

import signal
import sys
from contextlib import suppress

import psutil


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    processes = []  # psutil remembers when each began, so it never signals another that has taken over the id.
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
