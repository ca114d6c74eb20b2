"""What all native code shares: the layout of a call's frame, and a few routines in LLVM IR."""

import ctypes
import functools

from farcall_vm.native.llvm import MachineCode

MAX_BUFFERS = 62  # each is a bit of a positive word


class Field:
    """The words of a frame. No enum, whose members take Python too long to look up."""

    LIMIT = 0  # of SAVED, past which the code polls. Whoever stops the call makes it 0.
    SAVED = 1  # an estimate of the nanoseconds that the translation would have taken more
    POSITION = 2  # the step that last asked for a service
    THREAD = 3  # Python's state, while its lock is released
    SERVICE = 4  # a Python callable
    THREADS = 5
    HELPERS = 6  # how many threads are in `help`
    UNAIDED = 7  # nanoseconds of work that they could have shared since they were last woken
    FINISHED = 8
    KERNEL, ARGUMENTS, EXTENT, PART_SIZE = 9, 10, 11, 12
    UNCLAIMED, DONE = 13, 14  # counts of parts
    BUFFER_COUNT = 15
    BUFFERS = 16  # the address and the size of each
    EXCHANGE = BUFFERS + 2 * MAX_BUFFERS  # the arguments, and later the results


class Request:
    """What native code may ask of Python."""

    ALLOCATE = 0
    POLL = 1
    WAKE = 2


FAILED = -1  # from a routine or a region, when a Python exception is set

_ROUTINES = """
declare i32 @sched_yield()

; Takes Python's lock, and calls the frame's service.
define i64 @serve(ptr %f, i64 %request, i64 %a, i64 %b) {{
  %format = alloca [4 x i8]
  store [4 x i8] c"LLL\\00", ptr %format
  %thread_at = getelementptr i64, ptr %f, i64 {THREAD}
  %service_at = getelementptr i64, ptr %f, i64 {SERVICE}
  %thread = load ptr, ptr %thread_at
  %service = load ptr, ptr %service_at
  call void {PyEval_RestoreThread}(ptr %thread)
  %reply = call ptr (ptr, ptr, ...) {PyObject_CallFunction}(
    ptr %service, ptr %format, i64 %request, i64 %a, i64 %b)
  %raised = icmp eq ptr %reply, null
  br i1 %raised, label %end, label %read
read:
  %number = call i64 {PyLong_AsLongLong}(ptr %reply)
  call void {Py_DecRef}(ptr %reply)
  br label %end
end:
  %result = phi i64 [{FAILED}, %0], [%number, %read]
  call ptr {PyEval_SaveThread}()
  ret i64 %result
}}

; The number of a buffer of about that size which is not among the bits of %busy.
define i64 @take(ptr %f, i64 %size, i64 %busy) {{
  %count_at = getelementptr i64, ptr %f, i64 {BUFFER_COUNT}
  %buffers = getelementptr i64, ptr %f, i64 {BUFFERS}
  %count = load i64, ptr %count_at
  %largest = call i64 @llvm.umax.i64(i64 %size, i64 {SMALL})
  br label %again
again:
  %n = phi i64 [0, %0], [%next, %look]
  %more = icmp slt i64 %n, %count
  br i1 %more, label %look, label %ask
look:
  %next = add i64 %n, 1
  %capacity_at = getelementptr [2 x i64], ptr %buffers, i64 %n, i64 1
  %capacity = load i64, ptr %capacity_at
  %half = ashr i64 %capacity, 1
  %holds = icmp sge i64 %capacity, %size
  %snug = icmp sle i64 %half, %largest
  %bits = lshr i64 %busy, %n
  %used = trunc i64 %bits to i1
  %fits = and i1 %holds, %snug
  %good = select i1 %used, i1 0, i1 %fits
  br i1 %good, label %found, label %again
found:
  ret i64 %n
ask:
  %new = call i64 @serve(ptr %f, i64 {ALLOCATE}, i64 %size, i64 %busy)
  ret i64 %new
}}

define internal i1 @goes_on(ptr %f, i1 %more) {{
  %limit_at = getelementptr i64, ptr %f, i64 {LIMIT}
  %limit = load atomic i64, ptr %limit_at monotonic, align 8
  %running = icmp ne i64 %limit, 0
  %both = and i1 %running, %more
  ret i1 %both
}}

; Copies dense elements to strided ones, and gives the end of what it read.
; %axes has each axis' extent and stride. It gives up once the call is stopped.
define ptr @scatter(ptr %f, ptr %to, ptr %from, ptr %axes, i64 %rank, i64 %size) {{
  %inner_axes = getelementptr i64, ptr %axes, i64 2
  %stride_at = getelementptr i64, ptr %axes, i64 1
  %extent = load i64, ptr %axes
  %stride = load i64, ptr %stride_at
  %inner_rank = sub i64 %rank, 1
  %innermost = icmp eq i64 %rank, 1
  %how = select i1 %innermost, i64 %size, i64 0
  %unit = icmp eq i64 %stride, %size
  %dense = and i1 %innermost, %unit
  br i1 %dense, label %row, label %again
row:
  %copied = phi i64 [0, %0], [%further, %row]
  %bytes = mul i64 %extent, %size
  %left = sub i64 %bytes, %copied
  %piece = call i64 @llvm.smin.i64(i64 %left, i64 {UNPOLLED_BYTES})
  %piece_to = getelementptr i8, ptr %to, i64 %copied
  %piece_from = getelementptr i8, ptr %from, i64 %copied
  call void @llvm.memcpy.p0.p0.i64(ptr %piece_to, ptr %piece_from, i64 %piece, i1 0)
  %further = add i64 %copied, %piece
  %unfinished = icmp slt i64 %further, %bytes
  %row_goes_on = call i1 @goes_on(ptr %f, i1 %unfinished)
  br i1 %row_goes_on, label %row, label %row_done
row_done:
  %end = getelementptr i8, ptr %from, i64 %bytes
  ret ptr %end
again:
  %n = phi i64 [0, %0], [%next, %nested], {COPIED_COUNTS}
  %at = phi ptr [%from, %0], [%after, %nested], {COPIED_PLACES}
  %next = add i64 %n, 1
  %following = getelementptr i8, ptr %at, i64 %size
  %offset = mul i64 %n, %stride
  %target = getelementptr i8, ptr %to, i64 %offset
  %more = icmp slt i64 %n, %extent
  %goes_on = call i1 @goes_on(ptr %f, i1 %more)
  br i1 %goes_on, label %choose, label %done
choose:
  switch i64 %how, label %nested [{COPY_CASES}]
{COPIES}
nested:
  %after = call ptr @scatter(
    ptr %f, ptr %target, ptr %at, ptr %inner_axes, i64 %inner_rank, i64 %size)
  br label %again
done:
  ret ptr %at
}}

; Runs one part of the frame's kernel, if any is unclaimed.
define internal i1 @work(ptr %f) {{
  %unclaimed_at = getelementptr i64, ptr %f, i64 {UNCLAIMED}
  %seen = load atomic i64, ptr %unclaimed_at monotonic, align 8
  %hope = icmp sgt i64 %seen, 0
  br i1 %hope, label %claim, label %none
claim:
  %ticket = atomicrmw sub ptr %unclaimed_at, i64 1 acq_rel
  %won = icmp sgt i64 %ticket, 0
  br i1 %won, label %run, label %none
run:
  %job_at = getelementptr i64, ptr %f, i64 {KERNEL}
  %job = load {{ptr, ptr, i64, i64}}, ptr %job_at
  %kernel = extractvalue {{ptr, ptr, i64, i64}} %job, 0
  %arguments = extractvalue {{ptr, ptr, i64, i64}} %job, 1
  %extent = extractvalue {{ptr, ptr, i64, i64}} %job, 2
  %size = extractvalue {{ptr, ptr, i64, i64}} %job, 3
  %part = sub i64 %ticket, 1
  %offset = mul i64 %part, %size
  %end = add i64 %offset, %size
  %start = call i64 @llvm.smin.i64(i64 %offset, i64 %extent)
  %stop = call i64 @llvm.smin.i64(i64 %end, i64 %extent)
  call void %kernel(ptr %arguments, i64 %start, i64 %stop, i64 %part)
  %done_at = getelementptr i64, ptr %f, i64 {DONE}
  atomicrmw add ptr %done_at, i64 1 release
  ret i1 1
none:
  ret i1 0
}}

; Runs a kernel in parts, with whichever helpers come in time.
define i64 @spread(ptr %f, ptr %kernel, ptr %arguments, i64 %extent, i64 %parts, i64 %cost) {{
  %kernel_at = getelementptr i64, ptr %f, i64 {KERNEL}
  %arguments_at = getelementptr i64, ptr %f, i64 {ARGUMENTS}
  %extent_at = getelementptr i64, ptr %f, i64 {EXTENT}
  %size_at = getelementptr i64, ptr %f, i64 {PART_SIZE}
  %unclaimed_at = getelementptr i64, ptr %f, i64 {UNCLAIMED}
  %done_at = getelementptr i64, ptr %f, i64 {DONE}
  %threads_at = getelementptr i64, ptr %f, i64 {THREADS}
  %helpers_at = getelementptr i64, ptr %f, i64 {HELPERS}
  %unaided_at = getelementptr i64, ptr %f, i64 {UNAIDED}
  %last = sub i64 %extent, 1
  %below = udiv i64 %last, %parts
  %size = add i64 %below, 1
  store ptr %kernel, ptr %kernel_at
  store ptr %arguments, ptr %arguments_at
  store i64 %extent, ptr %extent_at
  store i64 %size, ptr %size_at
  store atomic i64 0, ptr %done_at monotonic, align 8
  store atomic i64 %parts, ptr %unclaimed_at release, align 8
  %threads = load i64, ptr %threads_at
  %helpers = load atomic i64, ptr %helpers_at monotonic, align 8
  %before = load i64, ptr %unaided_at
  %unaided = add i64 %before, %cost
  store i64 %unaided, ptr %unaided_at
  %others = sub i64 %threads, 1
  %missing = sub i64 %others, %helpers
  %short = icmp sgt i64 %missing, 0
  %due = icmp sgt i64 %unaided, {WORTH_WAKING}
  %wanted = and i1 %short, %due
  br i1 %wanted, label %wake, label %again
wake:
  store i64 0, ptr %unaided_at
  atomicrmw add ptr %helpers_at, i64 %missing monotonic
  %woken = call i64 @serve(ptr %f, i64 {WAKE}, i64 %missing, i64 0)
  br label %again
again:
  %result = phi i64 [0, %0], [%woken, %wake], [%result, %again], [%result, %wait]
  %worked = call i1 @work(ptr %f)
  br i1 %worked, label %again, label %check
check:
  %done = load atomic i64, ptr %done_at acquire, align 8
  %all = icmp eq i64 %done, %parts
  br i1 %all, label %end, label %wait
wait:
  call i32 @sched_yield()
  br label %again
end:
  ret i64 %result
}}

; What a helper does. It lingers, since a loop's next kernel is seldom far off.
define void @help(ptr %f) {{
  %finished_at = getelementptr i64, ptr %f, i64 {FINISHED}
  %helpers_at = getelementptr i64, ptr %f, i64 {HELPERS}
  br label %again
again:
  %idle = phi i64 [0, %0], [0, %again], [%longer, %wait]
  %worked = call i1 @work(ptr %f)
  br i1 %worked, label %again, label %wait
wait:
  call i32 @sched_yield()
  %longer = add i64 %idle, 1
  %finished = load atomic i64, ptr %finished_at monotonic, align 8
  %running = icmp eq i64 %finished, 0
  %patient = icmp slt i64 %longer, {LINGERING_YIELDS}
  %stay = and i1 %running, %patient
  br i1 %stay, label %again, label %end
end:
  atomicrmw sub ptr %helpers_at, i64 1 monotonic
  ret void
}}
"""
SMALL = 256  # bytes, up to which any small buffer will do
_COPY = """copy{0}:
  %element{0} = load i{1}, ptr %at, align 1
  store i{1} %element{0}, ptr %target, align 1
  br label %again"""
_SIZES = (1, 2, 4, 8, 16)
_PYTHON = "PyEval_RestoreThread PyEval_SaveThread PyObject_CallFunction PyLong_AsLongLong Py_DecRef"


def python_function(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


@functools.cache
def _routines() -> MachineCode:
    text = _ROUTINES.format(
        **{name: word for name, word in (vars(Field) | vars(Request)).items() if name.isupper()},
        **{name: f"inttoptr (i64 {python_function(name)} to ptr)" for name in _PYTHON.split()},
        FAILED=FAILED,
        SMALL=SMALL,
        UNPOLLED_BYTES=16 << 20,
        WORTH_WAKING=150_000,
        LINGERING_YIELDS=300,
        COPIES="\n".join(_COPY.format(size, 8 * size) for size in _SIZES),
        COPY_CASES=" ".join(f"i64 {size}, label %copy{size}" for size in _SIZES),
        COPIED_COUNTS=", ".join(f"[%next, %copy{size}]" for size in _SIZES),
        COPIED_PLACES=", ".join(f"[%following, %copy{size}]" for size in _SIZES),
    )
    return MachineCode(text, "serve", "take", "scatter", "spread", "help")


def routine_address(name: str) -> int:
    return _routines().addresses[name]
