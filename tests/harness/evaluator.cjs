// Reads a list of simulations as JSON, and writes a verdict or a fault for each.

const { readFileSync } = require("node:fs");
const { runSimulation } = require("@cloud-copilot/iam-simulate");

async function judge(simulation) {
  const reply = await runSimulation(simulation, {});
  if (reply.resultType === "error") return { fault: JSON.stringify(reply.errors) };
  if (reply.resultType !== "single") return { fault: "this action needs the ARN of one resource" };
  const ignored = reply.result.ignoredContextKeys;
  if (ignored.length) return { fault: `this request cannot have ${ignored.join(", ")}` };
  return { verdict: reply.overallResult };
}

// The evaluator drops KMS's keys for the pairs of an encryption context. So in policies and
// requests alike they become keys of the same type that it keeps.
const input = readFileSync(0, "utf8").replaceAll("kms:EncryptionContext:", "aws:PrincipalTag/kms-");

Promise.all(JSON.parse(input).map(judge)).then((replies) => console.log(JSON.stringify(replies)));
