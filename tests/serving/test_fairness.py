import asyncio
import random

import pytest

from peft_loraxs.serving.fairness import FairSlots

CAPACITY = 6


def grant_slots(holders, waiters, grants):
    """The reference: one list of (owner, identifier) in order of arrival."""
    while waiters:
        waiter = min(waiters, key=lambda waiter: (count_held(holders, waiter[0]), grants.get(waiter[0], -1)))
        if not is_allowed(holders, waiter[0]):
            return
        waiters.remove(waiter)
        holders.append(waiter)
        grants[waiter[0]] = max(grants.values(), default=0) + 1


def count_held(holders, owner):
    return sum(holder[0] == owner for holder in holders)


def is_allowed(holders, owner):
    return count_held(holders, owner) < 2 * (CAPACITY - len(holders))


@pytest.mark.parametrize("seed", range(5))
def test_slots_follow_the_reference_through_arrivals_and_cancellations(seed):
    slots, generator, running = FairSlots(CAPACITY), random.Random(seed), set()

    async def hold_forever(key):
        async with slots.hold_slot(key[0]):
            running.add(key)
            await asyncio.Event().wait()

    async def run_events():
        tasks, holders, waiters, grants = {}, [], [], {}
        for identifier in range(300):
            if not tasks or generator.random() < 0.6:
                key = generator.choice("aaabc"), identifier
                if is_granted := is_allowed(holders, key[0]):
                    grants[key[0]] = max(grants.values(), default=0) + 1
                (holders if is_granted else waiters).append(key)
                tasks[key] = asyncio.create_task(hold_forever(key))
            elif (key := generator.choice(generator.choice([holders, list(tasks)]))) in holders:
                tasks.pop(key).cancel()
                running.remove(key)
                holders.remove(key)
                grant_slots(holders, waiters, grants)
            else:
                tasks.pop(key).cancel()
                waiters.remove(key)
            grants = {owner: grants[owner] for owner, _ in holders + waiters if owner in grants}
            for _ in range(3):
                await asyncio.sleep(0)
            assert running == set(holders)
            assert (slots.used_count, slots.count_waiters()) == (len(holders), len(waiters))

    asyncio.run(run_events())
    assert (slots.used_count, slots.count_waiters()) == (0, 0)
