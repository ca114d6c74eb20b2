"""The system calls that a confined process may make, as seccomp filters. All others fail."""

import errno
import fcntl
import os
import socket
import termios
from collections.abc import Iterator
from contextlib import suppress

import seccompy
from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag

# These act on the process itself, on descriptors that it has, or on paths that Landlock checks.
_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile
    copy_file_range close close_range dup dup2 dup3 pipe pipe2 eventfd eventfd2 memfd_create
    ftruncate fallocate fadvise64 readahead fsync fdatasync flock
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


def general_filter(gpu: bool) -> Filter:
    """Compiled already, which is slow, so that each forked process only has to load it."""
    rules = Filter(Action.ERRNO | errno.EPERM, flags=FilterFlag.TSYNC)
    for call in _known(f"{_ALLOWED} {_ON_ITSELF}"):
        rules.allow(call)
    for call in _known(_ABSENT):
        rules.errno(call, errno.ENOSYS)
    for call in _known(_IGNORED_FOR_OTHERS):
        rules.allow(call, args={0: 0})
        rules.errno(call, 0)
    for name, flags in (("open", 1), ("openat", 2)):
        for call in _known(name):
            # Older versions of Landlock let these two truncate a file, and control a device.
            rules.errno(
                call, errno.EACCES, args=_bits(flags, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC)
            )
            rules.errno(call, errno.EACCES, args=_bits(flags, os.O_ACCMODE, os.O_ACCMODE))
            rules.allow(call)
    rules.allow("clone", args=_bits(0, _CLONE_THREAD | _CLONE_NAMESPACES, _CLONE_THREAD))
    for option in _PRCTLS:
        rules.allow("prctl", args=_int(0, option))
    for command in _FCNTLS:
        rules.allow("fcntl", args=_int(1, command))
    for name in _IOCTLS.split():
        rules.allow("ioctl", args=_int(1, getattr(termios, name)))
    for call_name in ("socketpair", "socket") if gpu else ("socketpair",):
        for kind in _UNIX_TYPES:
            rules.allow(call_name, args=[*_int(0, socket.AF_UNIX), *_bits(1, 0xF, kind)])
    if gpu:
        _allow_cuda(rules)
    assert rules.program
    return rules


def _allow_cuda(rules: Filter) -> None:
    for driver in _GPU_IOCTL_TYPES:
        rules.allow("ioctl", args=_bits(1, 0xFF00, driver << 8))
    # As it starts, the driver looks for an MPS daemon, and listens on a Unix socket of its own.
    rules.errno("connect", errno.ENOENT)
    rules.allow("bind")
    rules.allow("listen")
    rules.allow("move_pages", args={0: 0})


def own_process_filter() -> Filter:
    """What the general filter cannot know: this process's id. It must be loaded first."""
    rules = Filter(Action.ALLOW, flags=FilterFlag.TSYNC)
    for call in _known(_ON_ITSELF):
        rules.allow(call, args=_int(0, os.getpid()))
        if call == seccompy.syscall_nr("prlimit64"):  # To `kill`, 0 is the whole process group.
            rules.allow(call, args=_int(0, 0))
        rules.errno(call, errno.EPERM)
    return rules


def _known(names: str) -> Iterator[int]:
    """The numbers of those that this architecture has."""
    for name in names.split():
        with suppress(ValueError):
            yield seccompy.syscall_nr(name)


def _bits(argument: int, mask: int, value: int) -> list[ArgCmp]:
    return [ArgCmp(argument, CmpOp.MASKED_EQ, value, mask)]


def _int(argument: int, value: int) -> list[ArgCmp]:
    """The kernel ignores the upper half of an `int` argument."""
    return _bits(argument, 0xFFFFFFFF, value)
