//! Plain values for the unit tests of both the library and the binary.

use jiff::Timestamp;
use keywell_model::keys::PublicKey;
use keywell_model::state::Status;
use serde_json::{Value, json};

const POINTS: [(&str, &str); 4] = [
    ("KbO8yUhv8OZRIRt___w6ICKxZAmPvDJQ7HB1nll-zv0", "0OtjMaZMbP07E8oZQsCqMHJWjRCU7a09jW_vUFaCv0I"),
    ("X0YuKNIcr5d__ZIqtOTRz-jpQ4ppDYjvqt6UfZfZ4Pk", "1hWew6YNYmWREI-vGy5oCrZsp4ojJvuwGTjWGcncg54"),
    ("cqgtT7Lzto-kruROXJQ_hn_EjFzb106hbiOOUE1DEGw", "sFlGgj3uWlQxub_Fo7t31yA4IY6I98aH-m4s7BaGD0s"),
    ("XOhvmMC9eUV9KxqMa9WdfACcxYjqGA29ox-yGBtXWL4", "2TfPteEr-eA6Yqh3mY0NhChqt0g751Bz1TnBx6SigtE"),
];

#[allow(dead_code, reason = "only the binary renders times")]
pub(crate) fn now() -> Timestamp {
    "2030-01-10T12:00:00Z".parse().unwrap()
}

pub(crate) fn public_key(index: usize) -> PublicKey {
    let (x, y) = POINTS[index];
    serde_json::from_value(json!({"kty": "EC", "crv": "P-256", "x": x, "y": y})).unwrap()
}

/// The reference scenario.
pub(crate) fn ready() -> Status {
    let outputs = json!({
        "crossplane": {
            "aws": {
                "audience": "sts.amazonaws.com",
                "role-arn": "arn:aws:iam::111122223333:role/keywell/workloads/keywell-home-crossplane",
            },
            "vault": {"audience": "vault", "mount": "keywell-home", "role": "crossplane"},
        },
        "tailscale-operator": {"tailscale": {"audience": "api.tailscale.com/T1-k2", "client-id": "T1-k2"}},
    });
    serde_json::from_value(json!({
        "format": 1, "name": "home", "uid": "1", "url": "https://id.example/home", "generation": 3,
        "ready": true, "keySource": "upload",
        "providerArn": "arn:aws:iam::111122223333:oidc-provider/id.example/home",
        "inputs": {
            "keys/cluster": {"versionId": "k1", "accepted": true},
            "manifest.yaml": {"versionId": "m1", "accepted": true},
        },
        "keys": [key(0, "current", json!({"sources": ["cluster"]}))],
        "subjects": {
            "crossplane": "system:serviceaccount:crossplane-system:provider-*",
            "tailscale-operator": "system:serviceaccount:tailscale:operator",
        },
        "outputs": outputs,
        "conditions": [
            holds("Accepted", "every input was accepted"),
            holds("KeysReady", "1 key"),
            holds("Published", "the documents are served"),
            holds("Registered", "2 identities"),
        ],
    }))
    .unwrap()
}

/// The same as an earlier release wrote it, with another name for Vault's connection.
#[allow(dead_code, reason = "only the library tells parties apart")]
pub(crate) fn with_vault_named(name: &str) -> Status {
    let mut status = ready();
    let outputs = status.outputs.get_mut("crossplane").unwrap();
    let vault = outputs.remove("vault").unwrap();
    outputs.insert(name.parse().unwrap(), vault);
    status
}

/// A KMS issuer in mid-rotation, with a refused manifest and a party that is down.
pub(crate) fn troubled() -> Status {
    let refusal = "line 4: unknown field `scope\u{1b}[2J`";
    serde_json::from_value(json!({
        "format": 1, "name": "stable", "uid": "2", "url": "https://id.example/stable", "generation": 9,
        "ready": false, "keySource": "kms",
        "inputs": {"manifest.yaml": {"versionId": "m2", "accepted": false, "message": refusal}},
        "keys": [
            key(0, "next", json!({"changesAt": "2030-01-25T09:00:00Z", "trustedAt": "2030-01-10T12:04:00Z"})),
            key(1, "current", json!({"changesAt": "2030-01-25T09:00:00Z"})),
            key(2, "retiring", json!({"changesAt": "2030-01-10T11:55:00Z", "kid": "imported-1"})),
            key(3, "revoked", json!({"alg": null, "seenAt": null, "trustedAt": null})),
        ],
        "subjects": {"backup": "backup:*"},
        "outputs": {},
        "conditions": [
            fails("Accepted", "InvalidManifest", refusal, "did you mean `scopes`?"),
            holds("KeysReady", "3 keys"),
            holds("Published", "the documents are served"),
            fails("Registered", "Unavailable", "vault: no answer in time", "check the address"),
        ],
        "warnings": ["line 3: `retain` is shorter than a day"],
        "repairs": [{"at": "2030-01-10T08:30:00Z", "change": "update IAM role backup (subject)"}],
    }))
    .unwrap()
}

fn key(index: usize, state: &str, changes: Value) -> Value {
    let fingerprint = public_key(index).fingerprint().clone();
    let mut key = json!({
        "kid": fingerprint, "fingerprint": fingerprint, "state": state, "alg": "ES256",
        "since": "2030-01-08T09:00:00Z", "seenAt": "2030-01-08T09:00:00Z", "trustedAt": "2030-01-08T09:05:00Z",
    });
    key.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap());
    key
}

fn holds(kind: &str, message: &str) -> Value {
    json!({"type": kind, "status": "True", "reason": kind, "message": message,
           "lastTransitionTime": "2030-01-08T09:00:00Z"})
}

fn fails(kind: &str, reason: &str, message: &str, hint: &str) -> Value {
    json!({"type": kind, "status": "False", "reason": reason, "message": message, "hint": hint,
           "lastTransitionTime": "2030-01-10T11:58:30Z"})
}
