"""Each function's cold cost and memory, beside Python and an empty Rust handler."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import yaml

from bench.lab import Lab, binary, count, expect, lab
from bench.report import Row, duration, faster, size, within
from bench.sandbox import Run, Sandbox
from harness.examples import CROSSPLANE, EXAMPLES, reference
from harness.stack import STAGES, Json
from harness.tokens import Key
from harness.tools import ROOT

FLOOR = ROOT / "target/lambda/keywell-floor/bootstrap"
PYTHON = (sys.executable, "-I", Path(__file__).with_name("boto_function.py"))
# The SDK clients that each function uses for the measured event.
CLIENTS = {
    "rotate": ("s3",),
    "publish": ("s3",),
    "register": ("s3", "ssm", "iam"),
    "mint": ("s3", "kms"),
}
ROUNDS = 21
WARM_RUNS = 3


def measure() -> Iterator[Row]:
    with lab() as here:
        key = Key.rsa()
        creating = _create_reference(here, key)
        events = {stage: {"issuer": "home"} for stage in STAGES} | {"mint": _exchange(here, key)}
        subjects = {"floor": (partial(here.sandbox, FLOOR), events["rotate"])}
        for name, event in events.items():
            subjects[name] = (partial(here.function, name), event)
            subjects[f"python {name}"] = (partial(here.sandbox, *PYTHON, *CLIENTS[name]), event)

        # Subjects take turns, so that a busy moment falls on all alike.
        samples = defaultdict(list)
        for _ in range(ROUNDS):
            for name, (start, event) in subjects.items():
                samples[name].append(_cold_then_warm(start, event))
        cost = {name: median(map(_cold_cost, rounds)) for name, rounds in samples.items()}
        peak = {name: max(runs[-1].peak_bytes for runs in samples[name]) for name in samples}

        for name in events:
            yield faster(f"Cold cost, {name}", cost[name], "Python", cost[f"python {name}"], 25)
        for name in events:
            floor = f"empty handler {duration(cost['floor'])}"
            ratio = cost[name] / cost["floor"]
            yield Row(f"Cold cost over the floor, {name}", duration(cost[name]), floor, ratio)
        for name in events:
            highest = max(peak[name], creating.get(name, 0))
            python = f"Python {size(peak[f'python {name}'])}"
            yield within(f"Peak memory, {name}", highest, 32, python)
        sizes = sorted(binary(name).stat().st_size for name in events)
        floor = f"empty handler {size(FLOOR.stat().st_size)}"
        yield Row("Binary size", f"{size(sizes[0])} to {size(sizes[-1])}", floor)
        yield _mint_calls(here, events["mint"])


def _create_reference(here: Lab, key: Key) -> dict[str, int]:
    """Returns each stage's peak memory while it creates the issuer."""
    return {
        stage: run.peak_bytes for stage, run in here.seed([reference("home")], lambda: key).items()
    }


def _exchange(here: Lab, key: Key) -> Json:
    """Sets up examples/mint.yaml, and returns a request that it grants."""
    manifest = yaml.safe_load((EXAMPLES / "mint.yaml").read_text()) | {"cacheFor": "1s"}
    manifest["keys"]["publishAhead"] = "1s"
    here.stack.apply(manifest, ready=False)
    url = here.stack.wait(manifest["name"])["url"]
    token = key.token(here.stack.url("home"), CROSSPLANE, url, lifetime=3600)
    event = (ROOT / "events/mint-token-exchange.json").read_text()
    event = event.replace("/home/", f"/{manifest['name']}/").replace("&audience=vault", "")
    return dict(json.loads(event.replace("SUBJECT_TOKEN", token)))


def _cold_then_warm(start: Callable[[], Sandbox], event: Json) -> list[Run]:
    with start() as function:
        return [_checked(function.invoke(event)) for _ in range(1 + WARM_RUNS)]


def _checked(run: Run) -> Run:
    if run.reply and "issuers" in run.reply:
        return expect(run, "changed", "notReady")
    if run.reply and run.reply["statusCode"] != 200:
        raise RuntimeError(f"mint refused: {run.reply}")
    return run


def _cold_cost(runs: list[Run]) -> float:
    cold, *warm = runs
    return cold.seconds - median(run.seconds for run in warm)


def _mint_calls(here: Lab, event: Json) -> Row:
    with here.function("mint") as mint:
        mint.invoke(event)
        with here.cloud.proxy.record() as recorded:
            _checked(mint.invoke(event))
    calls = count(recorded)
    listed = ", ".join(f"{n} {service} {operation}" for (service, operation), n in calls.items())
    holds = dict(calls) == {("kms", "Sign"): 1}
    return Row("Calls of a warm mint", listed, target="1, to KMS", holds=holds)
