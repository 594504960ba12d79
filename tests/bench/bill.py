"""The monthly AWS bill of an idle stack, from the calls and the CPU time of one sweep."""

from bench.lab import Sweep
from bench.report import Row
from harness.stack import STAGES

SWEEPS = 4 * 730

# us-east-1 list prices in dollars, with no free tier. IAM, STS and standard SSM calls are free.
S3_READ = 0.0004 / 1000
S3_WRITE_OR_LIST = 0.005 / 1000
KMS_DECRYPT = 0.03 / 10_000
KMS_KEY = 1.00
INVOCATION = 0.20 / 1_000_000
FUNCTION_SECOND = 0.0000166667 * 128 / 1024
ALARMS_AND_METRIC = 4 * 0.10 + 0.30

# A 128 MB function gets this share of a core.
CPU_SHARE = 128 / 1769
# Assumed, not measured: what a call to AWS takes, and how many are under way at once.
CALL_SECONDS = 0.05
CALLS_AT_ONCE = 8


def row(issuers: int, sweep: Sweep) -> Row:
    s3 = sum(
        n * (S3_READ if operation.startswith("Get") else S3_WRITE_OR_LIST)
        for (service, operation), n in sweep.calls.items()
        if service in ("s3", "public")
    )
    waiting = sweep.calls.total() * CALL_SECONDS / min(issuers, CALLS_AT_ONCE)
    running = sweep.cpu_seconds / CPU_SHARE + waiting
    # Each read of a connection decrypts a SecureString.
    decrypts = sweep.calls["ssm", "GetParameter"] + sweep.calls["ssm", "GetParameterHistory"]
    parts = {
        "S3": SWEEPS * s3,
        "Lambda": SWEEPS * (running * FUNCTION_SECOND + len(STAGES) * INVOCATION),
        "KMS": SWEEPS * decrypts * KMS_DECRYPT,
        "CloudWatch": ALARMS_AND_METRIC,
    }
    total = sum(parts.values())
    name = f"Monthly bill, {issuers:,} issuer{'s' * (issuers > 1)}"
    detail = ", ".join(f"{service} {dollars:.2f}" for service, dollars in parts.items())
    detail += f"; {KMS_KEY:.2f} more if a secret is stored"
    if issuers > 1:
        return Row(name, f"${total:.2f}", detail)
    return Row(name, f"${total:.2f}", detail, target="< $1", holds=total < 1)
