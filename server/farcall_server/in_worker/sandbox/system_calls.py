"""The system calls that a confined process may make, as seccomp filters. All others fail."""

import errno
import fcntl
import os
import socket
import termios
from collections.abc import Iterator
from functools import cache

from farcall_server.in_worker.sandbox import seccomp
from farcall_server.in_worker.sandbox.seccomp import ALLOW, FAIL, Argument, Rule

# These act on the process itself, on descriptors that it has, or on paths that Landlock checks.
_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile
    copy_file_range close close_range dup dup2 dup3 pipe pipe2 eventfd eventfd2 memfd_create
    ftruncate fadvise64 readahead fsync fdatasync flock
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    epoll_pwait2 recvfrom recvmsg sendto sendmsg shutdown getsockname getpeername getsockopt
    setsockopt
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getdents getdents64 getcwd chdir fchdir umask creat mkdir mkdirat rmdir unlink unlinkat
    rename renameat renameat2 symlink symlinkat link linkat
    brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock membarrier mbind
    get_mempolicy set_mempolicy pkey_alloc pkey_free pkey_mprotect map_shadow_stack
    futex futex_waitv set_robust_list set_tid_address rseq arch_prctl exit exit_group
    restart_syscall sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_getattr
    sched_get_priority_max sched_get_priority_min getpriority getcpu
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack
    signalfd signalfd4 pause alarm getitimer setitimer timer_create timer_settime timer_gettime
    timer_getoverrun timer_delete timerfd_create timerfd_settime timerfd_gettime
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    getpid gettid getppid getpgrp getuid geteuid getgid getegid getresuid getresgid getgroups capget
    getrlimit setrlimit getrusage sysinfo uname getrandom
"""
# A filter cannot see these calls' arguments. The C library falls back on the older call.
_ABSENT = "clone3 openat2"
# Each takes a process's id first, and is allowed for this process alone.
_ON_ITSELF = "kill tgkill rt_sigqueueinfo rt_tgsigqueueinfo prlimit64"
# Libraries name their own threads by id, which a filter cannot tell from another process's, and
# some fail if they are refused. So these succeed for any id but the caller's, and do nothing.
_IGNORED_FOR_OTHERS = "sched_setaffinity sched_setscheduler sched_setparam sched_setattr"

_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_PUNCH_HOLE = 2
# PR_GET_DUMPABLE, PR_SET_NAME, PR_GET_NAME, PR_CAPBSET_READ, PR_SET_TIMERSLACK, PR_GET_TIMERSLACK,
# PR_GET_THP_DISABLE, PR_SVE_GET_VL, PR_SME_GET_VL, PR_GET_AUXV and PR_SET_VMA.
_PRCTLS = (3, 15, 16, 23, 29, 30, 42, 51, 64, 0x41555856, 0x53564D41)
# Duplicates, flags, locks, a pipe's size and seals. Not F_SETOWN, which aims signals, or leases.
_FCNTLS = (*range(fcntl.F_SETLKW + 1), 36, 37, 38, 1030, 1032, 1033, 1034)
_IOCTLS = "FIONBIO FIONREAD FIOCLEX FIONCLEX TCGETS TIOCGWINSZ TIOCOUTQ"
# The second byte of a request names its driver. These are NVIDIA's: unified memory, the resource
# manager, WSL's and Jetson's GPU, and the rest of Jetson's.
_GPU_IOCTL_TYPES = b"\0\7FGHNAC"
_UNIX_TYPES = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)  # A datagram could go to any address.


def restrict(gpu: bool) -> None:
    """From now on this process can make no others. Raises if the kernel has no seccomp."""
    seccomp.load(seccomp.assemble((), _about_itself(), ALLOW))
    seccomp.load(general_filter(gpu))


@cache
def general_filter(gpu: bool) -> bytes:
    """The template assembles it, so that each of its children only has to load it."""
    rules = [*_rules(), *(_for_cuda() if gpu else ())]
    return seccomp.assemble(f"{_ALLOWED} {_ON_ITSELF}".split(), rules, FAIL | errno.EPERM)


def _rules() -> Iterator[Rule]:
    for call in _ABSENT.split():
        yield Rule(call, FAIL | errno.ENOSYS)
    for call in _IGNORED_FOR_OTHERS.split():
        yield _allow(call, Argument(0, 0))
        yield Rule(call, FAIL | 0)
    for call, position in (("open", 1), ("openat", 2)):
        # Older versions of Landlock let these two truncate a file, and control a device.
        for flags in (os.O_RDONLY | os.O_TRUNC, os.O_ACCMODE):
            condition = Argument(position, flags, os.O_ACCMODE | flags)
            yield Rule(call, FAIL | errno.EACCES, (condition,))
        yield _allow(call)
    yield _allow("clone", Argument(0, _CLONE_THREAD, _CLONE_THREAD | _CLONE_NAMESPACES))
    yield _allow("fallocate", Argument(1, _PUNCH_HOLE, _PUNCH_HOLE))
    yield from (_allow("prctl", Argument(0, option)) for option in _PRCTLS)
    yield from (_allow("fcntl", Argument(1, command)) for command in _FCNTLS)
    yield from (_allow("ioctl", Argument(1, getattr(termios, name))) for name in _IOCTLS.split())
    yield from _unix_sockets("socketpair")


def _for_cuda() -> Iterator[Rule]:
    yield from (_allow("ioctl", Argument(1, driver << 8, 0xFF00)) for driver in _GPU_IOCTL_TYPES)
    # As it starts, the driver looks for an MPS daemon, and listens on a Unix socket of its own.
    yield from _unix_sockets("socket")
    yield Rule("connect", FAIL | errno.ENOENT)
    yield from (_allow("bind"), _allow("listen"), _allow("move_pages", Argument(0, 0)))


def _about_itself() -> Iterator[Rule]:
    """What the general filter cannot know: this process's id."""
    yield _allow("prlimit64", Argument(0, 0))  # To `kill`, 0 is the whole process group.
    for call in _ON_ITSELF.split():
        yield _allow(call, Argument(0, os.getpid()))
        yield Rule(call, FAIL | errno.EPERM)


def _unix_sockets(call: str) -> Iterator[Rule]:
    for kind in _UNIX_TYPES:
        yield _allow(call, Argument(0, socket.AF_UNIX), Argument(1, kind, 0xF))


def _allow(call: str, *conditions: Argument) -> Rule:
    return Rule(call, ALLOW, conditions)
