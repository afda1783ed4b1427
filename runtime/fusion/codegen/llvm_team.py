"""The native code of a `Team`: running a list of kernels, with helpers that poll a mailbox.

There is no lock. A caller owns the mailbox from when it sets `owner` until it clears it. For each
kernel it writes the job, and then a new `ticket`, whose low bytes hold the numbers of pieces. Any
thread may take a piece, by raising the piece's `claim` to the ticket, and adds one to `done` when
it has run it. The caller tries every piece itself, so it waits only for those that are running.

A helper reads the job only once it has a piece. One that is late with an old ticket gets none,
since the caller went on only after all of that ticket's pieces were claimed.

Each helper has a *seat*, with a state and a semaphore (one of Python's C locks, which need no GIL).

    ABSENT -> POLLING <-> ASLEEP -> ABSENT

A helper sets ASLEEP and then looks at `owner` again. A caller sets `owner` and then looks at the
seats. So one of them sees the other. Whoever changes ASLEEP to POLLING posts the semaphore.
"""

from __future__ import annotations

MOST_THREADS, MOST_PIECES = 63, 4  # the pieces are those of one thread
_LINE = 16  # words between those that different threads write
MAILBOX_WORDS = _LINE * (3 + MOST_THREADS * (1 + MOST_PIECES))
ABSENT, POLLING, _ASLEEP = range(3)
RECORD_WORDS = 5  # of a job: its kernel, the offset of its numbers, its units, threads and pieces
_SPINS, _YIELDS = 2**14, 16  # a helper's polls before it yields, and yields before it sleeps
_CALLS = 500  # after which it sleeps anyway, in case the processors have become busy
_SLEEP = 1_000_000  # microseconds, after which it leaves

_JOB = "ptr %kernel", "ptr %numbers", "ptr %scalars", "ptr %arrays", "i64 %units"
_PLACES = {"ticket": 0, **{field.partition("%")[2]: at for at, field in enumerate(_JOB, 1)}}
_PLACES |= {"owner": _LINE, "calls": _LINE + 1, "done": 2 * _LINE, "seats": 3 * _LINE}
_PLACES["claims"] = _LINE * (3 + MOST_THREADS)
OWNER = _PLACES["owner"]
_FIELDS = "\n  ".join(
    f"%{n}.at = getelementptr i64, ptr %mailbox, i64 {at}" for n, at in _PLACES.items()
)


def seat_words(seat: int) -> tuple[int, int]:
    """The places of its state and of its semaphore."""
    return _PLACES["seats"] + _LINE * seat, _PLACES["seats"] + _LINE * seat + 1


_SEAT = f"""%state.at = getelementptr [{_LINE} x i64], ptr %seats.at, i64 %seat
  %semaphore.at = getelementptr i64, ptr %state.at, i64 1
  %semaphore = load ptr, ptr %semaphore.at"""


def _from_asleep(state: int, name: str) -> str:
    """Change a seat's state, if it is still asleep. `name` is then true."""
    return f"""%pair = cmpxchg ptr %state.at, i64 {_ASLEEP}, i64 {state} seq_cst seq_cst
  %{name} = extractvalue {{i64, i1}} %pair, 1"""


def _each(instruction: str) -> str:
    return "\n  ".join(instruction.format(*field.split()) for field in _JOB)


SOURCE = f"""
declare i32 @sched_yield()
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)

define internal void @wake(ptr %mailbox, i64 %seat) nounwind {{
  {_FIELDS}
  {_SEAT}
  %state = load atomic i64, ptr %state.at seq_cst, align 8
  %is_asleep = icmp eq i64 %state, {_ASLEEP}
  br i1 %is_asleep, label %try, label %exit
try:
  {_from_asleep(POLLING, "is_mine")}
  br i1 %is_mine, label %post, label %exit
post:
  call void @PyThread_release_lock(ptr %semaphore)
  br label %exit
exit:
  ret void
}}

; Runs every piece that it can claim. It starts at its own, whose data its cache has.
define internal void @take(ptr %mailbox, i64 %ticket, i64 %seat) nounwind {{
entry:
  {_FIELDS}
  %pieces = and i64 %ticket, 255
  %shifted = lshr i64 %ticket, 8
  %each = and i64 %shifted, 7
  %own = mul i64 %seat, %each
  br label %look
look:
  %turn = phi i64 [0, %entry], [%turn.next, %next]
  %unwrapped = add i64 %own, %turn
  %piece = urem i64 %unwrapped, %pieces
  %claim.at = getelementptr [{_LINE} x i64], ptr %claims.at, i64 %piece
  %seen = load atomic i64, ptr %claim.at monotonic, align 8
  %is_free = icmp ult i64 %seen, %ticket
  br i1 %is_free, label %claim, label %next
claim:
  %before = atomicrmw umax ptr %claim.at, i64 %ticket acq_rel
  %is_mine = icmp ult i64 %before, %ticket
  br i1 %is_mine, label %work, label %next
work:
  {_each("{1} = load {0}, ptr {1}.at")}
  %low = mul i64 %units, %piece
  %high = add i64 %low, %units
  %begin = udiv i64 %low, %pieces
  %end = udiv i64 %high, %pieces
  call void %kernel(ptr %numbers, ptr %scalars, ptr %arrays, i64 %begin, i64 %end)
  atomicrmw add ptr %done.at, i64 1 release
  br label %next
next:
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %pieces
  br i1 %more, label %look, label %exit
exit:
  ret void
}}

define void @run(ptr %mailbox, ptr %jobs, ptr %scalars, ptr %arrays, i64 %threads) nounwind {{
entry:
  {_FIELDS}
  %count = load i64, ptr %jobs, align 1
  %wants = icmp ugt i64 %threads, 1
  br i1 %wants, label %own, label %start
own:
  %owner = atomicrmw xchg ptr %owner.at, i64 1 seq_cst
  %was_free = icmp eq i64 %owner, 0
  br i1 %was_free, label %gather, label %start
gather:
  %seat = phi i64 [1, %own], [%seat.next, %gather]
  call void @wake(ptr %mailbox, i64 %seat)
  %seat.next = add i64 %seat, 1
  %has_more = icmp ult i64 %seat.next, %threads
  br i1 %has_more, label %gather, label %start
start:
  %owns = phi i1 [false, %entry], [false, %own], [true, %gather]
  %first = getelementptr i64, ptr %jobs, i64 1
  br label %job
job:
  %index = phi i64 [0, %start], [%index.next, %next]
  %record.at = getelementptr [{RECORD_WORDS} x i64], ptr %first, i64 %index
  %record = load [{RECORD_WORDS} x i64], ptr %record.at, align 1
  %address = extractvalue [{RECORD_WORDS} x i64] %record, 0
  %offset = extractvalue [{RECORD_WORDS} x i64] %record, 1
  %units = extractvalue [{RECORD_WORDS} x i64] %record, 2
  %most = extractvalue [{RECORD_WORDS} x i64] %record, 3
  %each = extractvalue [{RECORD_WORDS} x i64] %record, 4
  %kernel = inttoptr i64 %address to ptr
  %numbers = getelementptr i8, ptr %jobs, i64 %offset
  %is_large = icmp ugt i64 %most, 1
  %shares = and i1 %owns, %is_large
  br i1 %shares, label %offer, label %alone
alone:
  call void %kernel(ptr %numbers, ptr %scalars, ptr %arrays, i64 0, i64 %units)
  br label %next
offer:
  %has_enough = icmp ult i64 %most, %threads
  %used = select i1 %has_enough, i64 %most, i64 %threads
  %pieces = mul i64 %used, %each
  {_each("store {0} {1}, ptr {1}.at")}
  store atomic i64 0, ptr %done.at monotonic, align 8
  %old = load atomic i64, ptr %ticket.at monotonic, align 8
  %filled = or i64 %old, 2047
  %base = add i64 %filled, 1
  %shifted = shl i64 %each, 8
  %counts = or i64 %shifted, %pieces
  %ticket = or i64 %base, %counts
  store atomic i64 %ticket, ptr %ticket.at release, align 8
  call void @take(ptr %mailbox, i64 %ticket, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %offer], [%spins.next, %waiting], [0, %yield]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is_done = icmp eq i64 %done, %pieces
  br i1 %is_done, label %next, label %waiting
waiting:
  %spins.next = add i64 %spins, 1
  %is_soon = icmp ult i64 %spins, {_SPINS}
  br i1 %is_soon, label %wait, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
next:
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %job, label %finish
finish:
  br i1 %owns, label %release, label %exit
release:
  atomicrmw add ptr %calls.at, i64 1 monotonic
  store atomic i64 0, ptr %owner.at release, align 8
  br label %exit
exit:
  ret void
}}

define void @help(ptr %mailbox, i64 %seat) nounwind {{
entry:
  {_FIELDS}
  {_SEAT}
  store atomic i64 {POLLING}, ptr %state.at seq_cst, align 8
  br label %awake
awake:
  %first_call = load atomic i64, ptr %calls.at monotonic, align 8
  br label %poll
poll:
  %last = phi i64 [0, %awake], [%ticket, %work], [%last, %idle], [%last, %yield], [%last, %check]
  %polls = phi i64 [0, %awake], [0, %work], [%polls.next, %idle], [0, %yield], [%polls.next, %check]
  %ticket = load atomic i64, ptr %ticket.at acquire, align 8
  %is_new = icmp ne i64 %ticket, %last
  br i1 %is_new, label %work, label %idle
work:
  call void @take(ptr %mailbox, i64 %ticket, i64 %seat)
  br label %poll
idle:
  %polls.next = add i64 %polls, 1
  %spins = urem i64 %polls.next, {_SPINS}
  %is_soon = icmp ne i64 %spins, 0
  br i1 %is_soon, label %poll, label %yield
yield:
  call i32 @sched_yield()
  %owner = load atomic i64, ptr %owner.at monotonic, align 8
  %is_owned = icmp ne i64 %owner, 0
  br i1 %is_owned, label %poll, label %check
check:
  %call = load atomic i64, ptr %calls.at monotonic, align 8
  %calls = sub i64 %call, %first_call
  %is_tired = icmp uge i64 %calls, {_CALLS}
  %is_unused = icmp uge i64 %polls, {_SPINS * _YIELDS}
  %sleeps = or i1 %is_tired, %is_unused
  br i1 %sleeps, label %announce, label %poll
announce:
  store atomic i64 {_ASLEEP}, ptr %state.at seq_cst, align 8
  %new_owner = load atomic i64, ptr %owner.at seq_cst, align 8
  %is_wanted = icmp ne i64 %new_owner, 0
  br i1 %is_wanted, label %wake_itself, label %sleep
wake_itself:
  call void @wake(ptr %mailbox, i64 %seat)
  br label %sleep
sleep:
  %status = call i32 @PyThread_acquire_lock_timed(ptr %semaphore, i64 {_SLEEP}, i32 0)
  %was_woken = icmp eq i32 %status, 1
  br i1 %was_woken, label %awake, label %leave
leave:
  {_from_asleep(ABSENT, "has_left")}
  br i1 %has_left, label %exit, label %sleep
exit:
  ret void
}}
"""
