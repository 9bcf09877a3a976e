"""Threads for a process that has no OpenMP. Each call that is running has a team of its own."""

from __future__ import annotations

from mlirpipe.runtime.cpu.native import workers
from mlirpipe.runtime.cpu.native.arenas import SHELVES, put_on, take_from
from mlirpipe.runtime.cpu.native.language import (
    Static,
    Struct,
    Trailing,
    Word,
    address,
    c,
    int32,
    pause,
)

_SPIN_NANOSECONDS = 1_000_000
"""How long a thread looks for its next job before it sleeps. Waking takes tens of microseconds."""
_SEMAPHORE_WORDS = 8

_idle = Static(SHELVES)


class Member(Struct):
    """One thread. The first of a team stands for the caller, and its semaphore counts the done."""

    pthread: Word
    following: Word
    leader: Word
    number: Word
    process: Word
    job: Word
    """The leader's. With 0, the threads end."""
    team_size: Word
    semaphore: Trailing


def run_on_pool(job: Word, threads: Word) -> Word:
    """If threads cannot be started, fewer do the work."""
    if threads == 1 or job.launch.is_in_step:
        return workers.work(job, 0, 1)
    leader = _idle_team()
    if not leader:
        return workers.work(job, 0, 1)
    last = leader
    while last.number + 1 < threads and (last.following or _add_member(last)):
        last = last.following
    leader.job, leader.team_size = job, last.number + 1
    _wake(leader)
    workers.work(job, 0, leader.team_size)
    for _ in range(last.number):
        _wait(leader.semaphore)
    _end_team(put_on(_idle, leader))


def end_pool() -> Word:
    for _ in range(SHELVES):
        _end_team(take_from(_idle))


def _idle_team() -> Word:
    """The teams that a forked child inherits have no threads, and are dropped."""
    process, leader = int32(c.getpid()), take_from(_idle)
    while leader and leader.process != process:
        leader = take_from(_idle)
    return leader if leader else _new_member(0)


def _new_member(leader: Word) -> Word:
    member = c.calloc(Member.WORDS + _SEMAPHORE_WORDS, 8)
    if member:
        member.leader, member.process = leader if leader else member, int32(c.getpid())
        c.sem_init(member.semaphore, 0, 0)
    return member


def _add_member(last: Word) -> Word:
    member = _new_member(last.leader)
    if member:
        member.number = last.number + 1
        if int32(c.pthread_create(address(member.pthread), 0, _serve, member)):
            c.free(member)
            return False
    last.following = member
    return member


def _wake(leader: Word) -> Word:
    member = leader.following
    while member and (member.number < leader.team_size or not leader.job):
        c.sem_post(member.semaphore)
        member = member.following


def _serve(member: Word) -> Word:
    leader = member.leader
    _wait(member.semaphore)
    while leader.job:
        workers.work(leader.job, member.number, leader.team_size)
        c.sem_post(leader.semaphore)
        _wait(member.semaphore)


def _wait(semaphore: Word) -> Word:
    spins, deadline = 0, workers.nanoseconds() + _SPIN_NANOSECONDS
    while int32(c.sem_trywait(semaphore)):
        pause()
        spins += 1
        if spins % 256 == 0 and workers.nanoseconds() > deadline:
            while int32(c.sem_wait(semaphore)):  # A signal ends the wait early.
                pause()
            return


def _end_team(leader: Word) -> Word:
    if not leader or leader.process != int32(c.getpid()):
        return
    leader.job = 0
    _wake(leader)
    member = leader.following
    while member:
        c.pthread_join(member.pthread, 0)
        ended, member = member, member.following
        c.free(ended)
    c.free(leader)
