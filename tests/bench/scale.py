"""How an idle sweep grows with issuers and with identities, and what it costs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from bench import bill
from bench.lab import Lab, Sweep, lab, manifest
from bench.report import Row, duration, within
from bench.sandbox import Run
from harness.stack import FunctionError
from harness.tokens import Key

IDENTITIES = 5
# Growth counts as linear up to this much above proportional, which allows for noise.
SLACK = 1.25
ONCE_A_SWEEP = ("POST /oauth/token", "GET /tailnet/-/keys")


def issuers(most: int) -> Iterator[Row]:
    few = most // 10
    sweeps: dict[int, Sweep] = {}
    with lab() as here:
        for total in sorted({1, 30, few, most}):
            new = range(max(sweeps, default=0), total)
            created = here.seed(manifest(f"c{n:04}", IDENTITIES) for n in new)
            sweeps[total] = _typical_sweep(here, tries=1 if total == most else 3)
            if total == few:
                starvation = _starvation(here, few, sweeps[few].runs["register"].seconds / 3)

    yield from _calls(sweeps[1], sweeps[few], few)
    yield from _growth(
        f"Sweep of {most:,} issuers", sweeps[most], f"{few}", sweeps[few], most / few
    )
    yield _memory(f"Creating {most:,} issuers", created)
    yield starvation
    for total in (1, 30, most):
        yield bill.row(total, sweeps[total])


def identities() -> Iterator[Row]:
    key = Key.rsa()
    with lab() as here:
        here.seed([manifest("home", 20)], lambda: key)
        small = _typical_sweep(here, tries=5)
        created = here.seed([manifest("home", 200)], lambda: key)
        large = _typical_sweep(here, tries=5)
    yield from _growth("Sweep of 200 identities", large, "20", small, 10)
    yield _memory("Creating 200 identities", created)


def _typical_sweep(here: Lab, tries: int) -> Sweep:
    sweeps = sorted((here.counted_sweep() for _ in range(tries)), key=lambda sweep: sweep.seconds)
    return sweeps[tries // 2]


def _growth(name: str, large: Sweep, few: str, small: Sweep, factor: float) -> Iterator[Row]:
    figures = [
        ("time", large.seconds, small.seconds, duration, factor * SLACK),
        ("functions' CPU", large.cpu_seconds, small.cpu_seconds, duration, factor * SLACK),
        ("calls", large.calls.total(), small.calls.total(), "{:,}".format, factor),
    ]
    for what, more, less, show, limit in figures:
        ratio, beside = more / less, f"{few}: {show(less)}"
        yield Row(f"{name}, {what}", show(more), beside, ratio, f"<= {limit:g}x", ratio <= limit)
    yield _memory(name, large.runs)


def _memory(name: str, runs: dict[str, Run]) -> Row:
    return within(f"{name}, peak memory", max(run.peak_bytes for run in runs.values()), 128)


def _calls(one: Sweep, many: Sweep, total: int) -> Iterator[Row]:
    for service in sorted({service for service, _ in one.calls}):
        first, all_ = (
            sum(n for (called, _), n in sweep.calls.items() if called == service)
            for sweep in (one, many)
        )
        yield Row(f"Calls of an idle sweep, {service}", f"1 issuer: {first}", f"{total}: {all_:,}")
    logins, lists = (many.calls["tailscale", operation] for operation in ONCE_A_SWEEP)
    result, holds = f"{logins} and {lists}", logins == lists == 1
    yield Row(f"Tailscale logins and lists, {total} issuers", result, target="1 each", holds=holds)


def _starvation(here: Lab, total: int, timeout: float) -> Row:
    """Sweeps `register` with too little time, until it has been through every issuer."""
    reached: set[str] = set()
    sweeps = 0
    with here.function("register") as register:
        while len(reached) < total and sweeps < 20:
            # A sweep that has to drop an issuer half way ends in an error.
            with here.cloud.proxy.record() as calls, suppress(FunctionError):
                register.invoke({}, timeout)
            sweeps += 1
            # An issuer's roles are the last thing that its check reads.
            roles = Counter(
                c.target.split("-")[1] for c in calls if c.operation == "ListRolePolicies"
            )
            reached |= {issuer for issuer, read in roles.items() if read == IDENTITIES // 2}
    return Row(
        f"Sweeps of {total} cut off at {duration(timeout)}",
        f"{len(reached)} checked in {sweeps} sweeps",
        target="none starved",
        holds=sweeps > 1 and len(reached) == total,
    )
